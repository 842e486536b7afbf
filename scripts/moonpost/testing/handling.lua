-- `t:handle`: puts one message into one consumer's queue, as it stood when an attempt began.

local answered = require "moonpost.testing.answered"
local foreign = require "moonpost.testing.foreign"
local native = require "moonpost.native"
local preview = require "moonpost.roles.consumer.preview"
local schema = require "moonpost.app.schema"
local text = require "moonpost.text"

---@class moonpost.testing.Handled: moonpost.testing.Foreign
---@field steps? table<string, string> The steps that have finished, each with its result as JSON text.
---@field waits? moonpost.testing.Answered[] The waits that have ended, in order.
---@field undoing? string It is being undone, for this reason.

---@class moonpost.testing.Followed
---@field consumer string
---@field message moonpost.testing.Message
---@field id? string By which the consumer knows it.
---@field ended? boolean Its first attempt has.

local ENDS = { done = true, duplicate = true, retried = true, deferred = true, failed = true, waiting = true }
local OWN_FIELDS = { steps = true, waits = true, undoing = true }

local check_steps = schema.map(schema.text(1, 255), function(result, path)
  local _, reason = native.json.decode(schema.of_type "string"(result, path), 255)
  return reason and schema.refuse(path, "a step's result is JSON text (%s)", reason) or result
end)

local handling = {}

---Runs in a worker.
---@param worker moonpost.Worker
---@param broker moonpost.testing.Broker
---@param spec moonpost.ConsumerSpec
---@param given moonpost.testing.Handled
---@return moonpost.testing.Followed
function handling.deliver(worker, broker, spec, given)
  local fields = {}
  for name, value in pairs(schema.of_type "table"(given, "t:handle")) do
    fields[name] = not OWN_FIELDS[name] and value or nil
  end
  local steps, message, properties = check_steps(given.steps or {}, "t:handle.steps"), foreign.read(fields, "t:handle")
  if message.exchange or message.queue then
    schema.refuse("t:handle", "it goes to the consumer's own queue, so it takes no `exchange` or `queue`")
  end
  local encoded, reason = native.amqp.encode_properties(properties, 255)
  local queued = {
    exchange = spec.exchange or "",
    routing_key = message.routing_key or spec.queue,
    properties = encoded or schema.refuse("t:handle", "the properties cannot be sent: %s", reason),
    body = message.body or message.data or "",
  }
  local delivery, arguments = preview.delivery(worker.generation, spec, queued), {}
  for _, name in ipairs(text.keys(steps)) do
    table.move({ name, steps[name] }, 1, 2, #arguments + 1, arguments)
  end
  local undoing = schema.of_type "string"(given.undoing or "", "t:handle.undoing")
  if arguments[1] or given.waits or given.undoing then
    local digest = delivery.digest or schema.refuse("t:handle", "a message with `steps` or `waits` needs an `id`")
    local ledger, record, token = worker.ledger, answered.seed(worker, delivery, given.waits or {})
    ledger:call(
      "steps_seed",
      ledger:partition(digest),
      spec.name,
      digest,
      record,
      token,
      undoing,
      table.unpack(arguments)
    )
  end
  broker:queue(spec.queue):push(queued)
  return { consumer = spec.name, message = queued, id = delivery.name or delivery.id }
end

---Takes each event of the app's deliveries.
---@param followed moonpost.testing.Followed
---@param event string
---@param delivery moonpost.Delivery
function handling.follow(followed, event, delivery)
  local message = followed.message
  if
    delivery.consumer == followed.consumer
    and delivery.body == message.body
    and delivery.properties == message.properties
  then
    followed.id, followed.ended = delivery.name or delivery.id, followed.ended or ENDS[event]
  end
end

return handling
