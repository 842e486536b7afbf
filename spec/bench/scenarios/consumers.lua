-- The same load over 20 consumers and over 200. A message's CPU is ours and Redis's together.

local Growth = require "spec.bench.growth"

local function run(bench)
  local medians = Growth.compare(bench, { 20, 200 }, { "consumers" }, function(consumers)
    local growth = Growth.new(bench, { BENCH_CONSUMERS = tostring(consumers), BENCH_CONCURRENCY = "32" })
    growth:phase("consumers", { send = bench.count, handle = bench.count })
    return growth:result(bench.count)
  end)
  local function cost(figures)
    return figures["consumers client"] + figures["consumers redis"]
  end
  local ratio = cost(medians["200"]) / cost(medians["20"])
  bench:target("CPU for 200 consumers, against 20", "%.2f×", ratio, { at_most = 1.3, aim = 1.1 })
end

return {
  summary = "The same messages spread over 20 and 200 consumers",
  count = 100000,
  runs = 5,
  by_default = true,
  run = run,
}
