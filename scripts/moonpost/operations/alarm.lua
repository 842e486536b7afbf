-- Finds out whether RabbitMQ has an alarm. It tells only a connection that publishes, so an idle app would not hear.

local Condition = require "moonpost.async.condition"
local Confirms = require "moonpost.clients.amqp.confirms"
local Parcel = require "moonpost.message.parcel"

local LOOK_SECONDS = 0.02

local alarm = {}

---Publishes a message that no queue takes. Under an alarm the connection is `blocked` from then until that clears.
---@param worker moonpost.Worker
---@param connection moonpost.AmqpConnection
---@param seconds number
---@return boolean answered
function alarm.probe(worker, connection, seconds)
  local channel = not connection.blocked and connection:channel()
  if not channel then
    return false
  end
  local changed, answered, give_up = Condition.new(), false, worker.loop.now() + seconds
  local confirms = Confirms.new(channel, function()
    answered = true
    changed:notify()
  end)
  local routing_key = "moonpost.probe." .. worker:uuid()
  confirms:publish { { exchange = "", routing_key = routing_key, properties = Parcel.PROPERTIES, body = "?" } }
  confirms:retire()
  while not (answered or connection.blocked) and worker.loop.now() < give_up do
    changed:wait(LOOK_SECONDS)
  end
  return answered
end

---Probes on the worker's own connection for publishing, whose state the overview shows.
---@param worker moonpost.Worker
---@return boolean blocked
function alarm.look(worker)
  local connection = worker.publishing:await(0)
  return connection ~= nil and not alarm.probe(worker, connection, 1) and connection.blocked ~= nil
end

return alarm
