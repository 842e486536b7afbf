-- Loads of other shapes: bodies of other sizes, and messages that fail once.

local Growth = require "spec.bench.growth"

local ALL_BYTES = 256 * 1024 * 1024

return {
  summary = "Bodies from 100 bytes to 8 MiB, and half of all messages failing once",
  count = 100000,
  run = function(bench)
    local function flood(phase, count, env, plan)
      local growth = Growth.new(bench, env)
      plan = plan or {}
      plan.send, plan.handle = count, count
      growth:phase(phase, plan)
      return growth:result(count)
    end
    Growth.tenfold(bench, { "half fail once" }, function(size)
      return flood("half fail once", size, { BENCH_FAIL = "half" })
    end, { bench.count // 2, bench.count * 5 })
    Growth.compare(bench, { 100, 10000, 1000000, 8388608 }, { "body bytes" }, function(bytes)
      local at_once = math.max(2, math.min(1000, 16000000 // bytes))
      local plan = { bytes = bytes - 24, senders = at_once }
      return flood(
        "body bytes",
        math.min(bench.count, ALL_BYTES // bytes),
        { BENCH_CONCURRENCY = tostring(at_once) },
        plan
      )
    end)
  end,
}
