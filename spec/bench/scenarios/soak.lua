-- A long steady load with retries, watching the memory of the worker and of Redis.

local Growth = require "spec.bench.growth"
local support = require "spec.support"
local task = require "moonpost.async.task"

local SAMPLES, A_TENTH_OF_A_SECOND = 10, 50

local SENDER = ([[
local pad, n = ("x"):rep(236), 0
moonpost.timer.every("100ms", function()
  for _ = 1, %d do
    n = n + 1
    moonpost.spawn(moonpost.send, "job1", { n = n, pad = pad })
  end
end)
moonpost.sleep((...))
]]):format(A_TENTH_OF_A_SECOND)

local function soak(bench)
  local growth = Growth.new(bench, { BENCH_FAIL = "half", BENCH_DEDUPE = "1m", BENCH_CONCURRENCY = "32" })
  local app, redis, figures = growth.app, support.redis(bench.redis.url), {}
  local worker =
    app:spawn("exec", "--roles", "producer,consumer,scanner,failed", app:script(SENDER), bench.count + 5 .. "s")
  for sample = 1, SAMPLES do
    task.sleep(bench.count / SAMPLES)
    figures["worker " .. sample] = support.read("/proc/" .. worker.pid .. "/status"):match "VmRSS:%s*(%d+)" * 1024 / 1e6
    figures["redis " .. sample] = redis("INFO", "memory"):match "used_memory:(%d+)" / 1e6
    figures["done " .. sample] = growth:committed()
  end
  assert(worker:wait(60) == 0, "the worker failed")
  return figures
end

return {
  summary = "500 messages a second for as many seconds as the count, half of them failing once, with a 1 min dedupe",
  count = 1200,
  run = function(bench)
    bench.runs = 1
    local figures = bench:interleave({
      {
        name = "soak",
        run = function()
          return soak(bench)
        end,
      },
    }).soak
    local rows = { { "Seconds", "Committed", "Worker MB", "Redis MB" } }
    for sample = 1, SAMPLES do
      local row = ("%.0f %.0f %.1f %.1f"):format(
        bench.count * sample / SAMPLES,
        figures["done " .. sample],
        figures["worker " .. sample],
        figures["redis " .. sample]
      )
      rows[sample + 1] = { row:match "(%S+) (%S+) (%S+) (%S+)" }
    end
    bench:table(rows)
    bench:target(
      "Worker memory, last against second sample",
      "%.2f×",
      figures["worker " .. SAMPLES] / figures["worker 2"],
      { at_most = 1.1 }
    )
  end,
}
