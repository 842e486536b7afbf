-- Which queue arguments the in-memory broker refuses and compares. Like RabbitMQ, it ignores one that it does not know.

local refusal = require "moonpost.testing.broker.refusal"

local function count(most)
  return function(value)
    if math.type(value) ~= "integer" then
      return "expected integer"
    end
    return value < 0 and ("{value_negative,%d}"):format(value)
      or value > most and ("{max_value_exceeded,%d}"):format(value)
  end
end

local function of_type(kind)
  return function(value)
    return type(value) ~= kind and "unacceptable_type"
  end
end

local any_count, a_string = count(math.maxinteger), of_type "string"

---In the order in which RabbitMQ compares them: the name, what is wrong with a value, and the only type that takes it.
---@type { [1]: string, [2]: (fun(value: any): string|false), [3]: string? }[]
local KNOWN = {
  { "x-expires", any_count },
  { "x-message-ttl", any_count },
  { "x-dead-letter-exchange", a_string },
  { "x-dead-letter-routing-key", a_string },
  { "x-dead-letter-strategy", a_string, "quorum" },
  { "x-max-length", any_count },
  { "x-max-length-bytes", any_count },
  { "x-max-in-memory-length", any_count, "quorum" },
  { "x-max-in-memory-bytes", any_count, "quorum" },
  { "x-max-priority", count(255), "classic" },
  { "x-overflow", a_string },
  { "x-queue-mode", a_string, "classic" },
  { "x-queue-version", any_count, "classic" },
  { "x-single-active-consumer", of_type "boolean" },
  { "x-delivery-limit", of_type "number", "quorum" },
  { "x-quorum-initial-group-size", any_count, "quorum" },
  { "x-queue-leader-locator", a_string, "quorum" },
  { "x-queue-master-locator", a_string, "classic" },
  { "x-max-age", a_string, "stream" },
  { "x-stream-max-segment-size-bytes", any_count, "stream" },
  { "x-initial-cluster-size", any_count, "stream" },
}

local arguments = {}

---Those that a second declaration must repeat.
---@type string[]
arguments.COMPARED = {}
for index, known in ipairs(KNOWN) do
  arguments.COMPARED[index] = known[1]
end

---@param broker moonpost.testing.Broker
---@param queue moonpost.testing.Queue One that is about to be made.
function arguments.check(broker, queue)
  local subject, given, kind =
    refusal.name("queue", queue.name), queue.arguments, queue.quorum and "quorum" or "classic"
  if (given["x-queue-type"] or kind) ~= kind then
    refusal.lack(broker, "queues of type " .. given["x-queue-type"])
  end
  for _, known in ipairs(KNOWN) do
    local name, fault_of, only = table.unpack(known)
    if given[name] ~= nil and (only or kind) ~= kind then
      refusal.raise(406, "invalid arg '%s' for %s of queue type rabbit_%s_queue", name, subject, kind)
    elseif given[name] ~= nil and fault_of(given[name]) then
      refusal.raise(406, "invalid arg '%s' for %s: %s", name, subject, fault_of(given[name]))
    end
  end
end

return arguments
