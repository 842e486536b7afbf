-- Measures a script of app/ under `moonpost exec`, and makes sure that its work was really done.

local support = require "spec.support"

-- `tuning` is nil for the defaults, or has the consumer's `concurrency` and, to publish through the default exchange as
-- the peers do, `direct`. The script gets `count` and the further words.
return function(bench, tuning, script, count, ...)
  local app = bench:app({
    ["app.lua"] = support.read "spec/bench/app/app.lua",
    [script] = support.read("spec/bench/app/" .. script),
  }, {
    BENCH_CONCURRENCY = tuning and tostring(tuning.concurrency) or false,
    BENCH_DIRECT = tuning and tuning.direct and "1" or false,
  })
  local result, cost =
    bench:measure(app:command("exec", "--roles", "producer,consumer,scanner,failed", script, count, ...))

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
