-- Checks that RabbitMQ is there, has no alarm, and has the app's topology. It creates nothing.

local Condition = require "moonpost.async.condition"
local Confirms = require "moonpost.clients.amqp.confirms"
local Connection = require "moonpost.clients.amqp.connection"
local Parcel = require "moonpost.message.parcel"
local Topology = require "moonpost.worker.topology"
local endpoints = require "moonpost.clients.endpoints"

local PROBE_SECONDS, NOT_FOUND = 3, 404

local broker = {}

---A broker tells of an alarm only to a connection that publishes, so this sends a message that no queue takes.
---@param worker moonpost.Worker
---@param connection moonpost.AmqpConnection
---@param findings moonpost.Findings
local function probe(worker, connection, findings)
  local changed, answered, channel = Condition.new(), false, connection:channel()
  function connection.on_change()
    changed:notify()
  end
  if channel then
    Confirms.new(channel, function()
      answered = true
      changed:notify()
    end):publish {
      exchange = "",
      routing_key = "moonpost.probe." .. worker:uuid(),
      properties = Parcel.PROPERTIES,
      body = "?",
    }
    changed:wait(PROBE_SECONDS)
  end
  if connection.blocked or not answered then
    local message = ("RabbitMQ at %s has an alarm and blocks publishers: %s"):format(
      connection.label,
      connection.blocked or "it is silent"
    )
    findings:add("fail", "alarm", message, "free memory or disk on the broker; sends wait in the outbox meanwhile")
  else
    findings:add("ok", "alarm", "RabbitMQ has no alarm")
  end
end

---Declaring what exists changes nothing, and is the one way to have its arguments compared.
---@param worker moonpost.Worker
---@param findings moonpost.Findings
local function compare(worker, findings)
  local before, count = #findings, 0
  for _, declaration in ipairs(Topology.plan(worker.app, true)) do
    local fields, title = declaration.fields, declaration.title
    if declaration.method ~= "queue.bind" then
      local look = { queue = fields.queue, exchange = fields.exchange, passive = true }
      local channel <close>, err = worker.amqp:channel(0)
      if channel then
        err = select(2, channel:call(declaration.method, look))
      end
      if not (err and err.reply_code == NOT_FOUND) then
        count, err = count + 1, err or select(2, worker.topology:apply { declaration })
        if err then
          findings:add("fail", "topology", err.message, "make app.lua and the broker agree; nothing is deleted for you")
        end
      elseif fields.passive then
        findings:add(
          "fail",
          "topology",
          title .. " does not exist",
          "have its owner create it, or drop `declare = false`"
        )
      elseif not (fields.arguments or {})["x-dead-letter-strategy"] then -- A wait queue is made when it is needed.
        findings:add("warn", "topology", title .. " does not exist yet", "run `moonpost declare`, or start a worker")
      end
    end
  end
  if #findings == before then
    findings:add("ok", "topology", ("%d exchanges and queues exist with the right arguments"):format(count))
  end
end

---@param worker moonpost.Worker
---@param findings moonpost.Findings
function broker.examine(worker, findings)
  local reached = false
  for _, endpoint in ipairs(endpoints.amqp(worker:setting "AMQP_URL")) do
    local connection, err = Connection.open(worker.loop, endpoint, "moonpost doctor")
    if connection then
      reached = true
      findings:add("ok", "connection", ("RabbitMQ at %s takes our login"):format(connection.label))
      findings:version("RabbitMQ", connection.server.version, 3, 10)
      probe(worker, connection, findings)
      connection:close()
    elseif err then
      local advice = err.code == "refused" and "correct MOONPOST_AMQP_URL, or give that user access to the vhost"
        or "start RabbitMQ, or correct MOONPOST_AMQP_URL"
      findings:add("fail", "connection", err.message, advice)
    end
  end
  if reached then
    compare(worker, findings)
  end
end

return broker
