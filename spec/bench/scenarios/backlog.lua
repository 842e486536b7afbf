-- A backlog in a queue, in the outbox after an outage of the broker, and of delayed sends.

local Growth = require "spec.bench.growth"
local host = require "moonpost.host"

local PHASES = { "drain a queue", "fill the outbox", "drain the outbox", "delay sends", "deliver them" }

return {
  summary = "Backlogs in a queue, in the outbox and of delayed sends, at a tenth of the count and at the whole",
  count = 1000000,
  run = function(bench)
    Growth.tenfold(bench, PHASES, function(size)
      local growth = Growth.new(bench)
      growth:phase("fill a queue", { send = size })
      growth:phase("drain a queue", { handle = size })
      growth:phase(
        "fill the outbox",
        { send = size },
        { MOONPOST_AMQP_URL = "amqp://127.0.0.1:" .. host.system.free_port() }
      )
      growth:phase("drain the outbox", { handle = size })
      growth:phase("delay sends", { send = size, delay = "1s" })
      growth:phase("deliver them", { handle = size })
      return growth:result(3 * size)
    end)
  end,
}
