-- One, two and four workers on one queue, with a handler that waits.

local Growth = require "spec.bench.growth"
local host = require "moonpost.host"
local support = require "spec.support"

local function rate(bench, workers)
  local growth, count = Growth.new(bench, { BENCH_WAIT = "10ms", BENCH_CONCURRENCY = "32" }), bench.count * workers
  local app, redis = growth.app, support.redis(bench.redis.url)
  local function await_done(least)
    support.eventually(function()
      return tonumber(redis("HGET", ("{%s:0}:totals"):format(app.name), "done:work1") or 0) >= least
    end, "the work to end", 600)
    return host.now()
  end
  growth:phase("fill", { send = count })
  app:ok("pause", "work1")
  for _ = 1, workers do
    app:start("--log-level", "info")
  end
  app:ok("resume", "work1")
  local first = tonumber(redis("HGET", ("{%s:0}:totals"):format(app.name), "done:work1") or 0)
  local started = host.now()
  return { rate = (count - first) / (await_done(count) - started) }
end

return {
  summary = "One, two and four workers at the default concurrency, with a handler that waits 10 ms",
  count = 20000,
  run = function(bench)
    local contestants, rows = {}, { { "Workers", "Messages/s", "× one" } }
    for index, workers in ipairs { 1, 2, 4 } do
      contestants[index] = {
        name = tostring(workers),
        run = function()
          return rate(bench, workers)
        end,
      }
    end
    local medians = bench:interleave(contestants)
    for index, contestant in ipairs(contestants) do
      local its = medians[contestant.name].rate
      rows[index + 1] = { contestant.name, ("%.0f"):format(its), ("%.2f"):format(its / medians["1"].rate) }
    end
    bench:table(rows)
  end,
}
