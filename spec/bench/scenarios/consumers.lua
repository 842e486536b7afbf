-- The same load over 20 consumers and over 200. A message's CPU is ours and Redis's together.

local Growth = require "spec.bench.growth"

local OURS, OLD = "Moonpost", "Release 0.1.0"
local FEW, MANY = 20, 200

local function contestant(bench, program, consumers)
  local function run()
    local env = { BENCH_CONSUMERS = tostring(consumers), BENCH_CONCURRENCY = "32" }
    local growth = Growth.new(bench, env, { release = program == OLD, name = "spread" .. consumers })
    growth:phase("flood", { send = bench.count, handle = bench.count })
    return growth:result(bench.count)
  end
  return { name = ("%s, %d consumers"):format(program, consumers), run = run }
end

local function run(bench)
  local list = {}
  for _, program in ipairs { OURS, OLD } do
    list[#list + 1] = contestant(bench, program, FEW)
    list[#list + 1] = contestant(bench, program, MANY)
  end
  local medians, growths = bench:interleave(list), {}
  local function cost(index)
    local its = medians[list[index].name]
    return its["flood client"] + its["flood redis"]
  end
  local rows = { { "Program", "Messages/s", "Client µs", "Redis µs", "Peak MB", "CPU × that for " .. FEW } }
  for index, entry in ipairs(list) do
    local its = medians[entry.name]
    growths[index] = index % 2 == 0 and cost(index) / cost(index - 1) or 1
    rows[index + 1] = {
      entry.name,
      ("%.0f"):format(its["flood rate"]),
      ("%.1f"):format(its["flood client"]),
      ("%.1f"):format(its["flood redis"]),
      ("%.1f"):format(its["flood peak"]),
      ("%.2f"):format(growths[index]),
    }
  end
  bench:table(rows)
  bench:target("CPU for 200 consumers, against 20", "%.2f×", growths[2], { at_most = 1.3, aim = 1.1 })
end

return {
  summary = "The same messages spread over 20 and 200 consumers",
  count = 80000,
  runs = 5,
  by_default = true,
  run = run,
}
