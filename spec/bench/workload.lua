-- Measures a script of app/ under `moonpost exec`, and makes sure that its work was really done.

local builds = require "spec.upgrade.builds"
local support = require "spec.support"

-- The script gets `count` and the further words. `setup` is empty for this build with default settings, or has:
--   concurrency  the consumer's
--   exchange     "default" to publish straight to the queue
--   env          further variables
--   release      true to run the last release
--   folder       with `release`, that of another earlier commit
--   redis_url    another way to this run's Redis
--   under        the words of a program that runs Moonpost, such as a profiler
return function(bench, setup, script, count, ...)
  local app = bench:app({
    ["app.lua"] = support.read "spec/bench/app/app.lua",
    [script] = support.read("spec/bench/app/" .. script),
  }, {
    BENCH_CONCURRENCY = setup.concurrency and tostring(setup.concurrency) or false,
    BENCH_DIRECT = setup.exchange == "default" and "1" or false,
  })
  app = setup.release and builds.release(app, setup.folder) or app
  local argv, options = app:command("exec", "--roles", "producer,consumer,scanner,failed", script, count, ...)
  options.env.MOONPOST_REDIS_URL = setup.redis_url or bench.redis.url
  for name, value in pairs(setup.env or {}) do
    options.env[name] = value
  end
  local words = { table.unpack(setup.under or {}) }
  local result, cost = bench:measure(table.move(argv, 1, #argv, #words + 1, words), options)

  local status = app:json("status", "--json")
  local work = status.consumers[1]
  if status.sent ~= count or work.done ~= count or work.ready ~= 0 or status.outbox.records ~= 0 then
    local problem = "of %d messages, the servers show %d accepted, %d committed, %d queued and %d in the outbox"
    error(problem:format(count, status.sent, work.done, work.ready, status.outbox.records), 0)
  end
  local broker = support.amqp(bench.rabbitmq.url)
  for _, queue in ipairs { ".work", ".failed" } do
    broker:call("queue.delete", { queue = app.name .. queue })
  end
  return result, cost
end
