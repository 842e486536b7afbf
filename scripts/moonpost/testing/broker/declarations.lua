-- The in-memory broker's methods that change its topology.

local Exchange = require "moonpost.testing.broker.exchange"
local Queue = require "moonpost.testing.broker.queue"
local arguments = require "moonpost.testing.broker.arguments"
local refusal = require "moonpost.testing.broker.refusal"
local text = require "moonpost.text"

local named, refuse = refusal.name, refusal.raise

local TYPE_NAMES = { string = "longstr", boolean = "bool" }

---Each takes the method's fields, and returns those of its "-ok".
---@type table<string, fun(channel: moonpost.testing.Channel, fields: table): table?>
local declarations = {}

---@param value any
---@param typed boolean RabbitMQ names the type when the other side has no value.
---@return string
local function shown(value, typed)
  if value == nil then
    return "none"
  elseif typed then
    return ("the value '%s' of type '%s'"):format(value, TYPE_NAMES[type(value)] or "long")
  end
  return ("'%s'"):format(value)
end

---@param subject string
---@param key string
---@param received any
---@param current any
local function require_equal(subject, key, received, current)
  if received ~= current then
    local new, old = shown(received, current == nil), shown(current, received == nil)
    refuse(406, "inequivalent arg '%s' for %s: received %s but current is %s", key, subject, new, old)
  end
end

---@param kind "queue"|"exchange"
---@param name string
local function require_unreserved(kind, name)
  if text.starts(name, "amq.") then
    refuse(403, "%s name '%s' contains reserved prefix 'amq.*'", kind, name)
  end
end

declarations["exchange.declare"] = function(channel, fields)
  local broker, name = channel.broker, fields.exchange or ""
  if fields.passive then
    channel:exchange(name)
    return
  elseif fields.type == "headers" or text.starts(fields.type or "", "x-") then
    refusal.lack(broker, "exchanges of type " .. fields.type)
  elseif not Exchange.MATCHES[fields.type] then
    refuse(503, "unknown exchange type '%s'", fields.type or "")
  elseif next(fields.arguments or {}) then
    refusal.lack(broker, "the exchange argument " .. text.keys(fields.arguments)[1])
  end
  local new = Exchange.new(name, fields)
  if name ~= "" and not broker.exchanges[name] then
    require_unreserved("exchange", name)
    broker.exchanges[name] = new
  end
  local current = channel:exchange(name)
  for _, key in ipairs { "type", "durable", "auto_delete", "internal" } do
    require_equal(named("exchange", name), key, new[key], current[key])
  end
end

declarations["exchange.delete"] = function(channel, fields)
  local exchanges, name = channel.broker.exchanges, fields.exchange or ""
  if fields.if_unused and exchanges[name] and exchanges[name].bindings[1] then
    refuse(406, "%s in use", named("exchange", name))
  end
  exchanges[name] = nil
end

---@param channel moonpost.testing.Channel
---@param queue moonpost.testing.Queue
local function create(channel, queue)
  local subject = named("queue", queue.name)
  arguments.check(channel.broker, queue)
  local unfit = queue.auto_delete and "auto-delete"
    or queue.owner and "exclusive-owner"
    or not queue.durable and "non-durable"
  if queue.quorum and unfit then
    refuse(406, "invalid property '%s' for %s", unfit, subject)
  end
  channel.broker.queues[queue.name] = queue
  queue:configure()
end

declarations["queue.declare"] = function(channel, fields)
  local broker, name = channel.broker, fields.queue or ""
  if not fields.passive then
    require_unreserved("queue", name)
    name = name == "" and broker:new_name "amq.gen-" or name
    local new = Queue.new(broker, name, fields)
    new.owner = fields.exclusive and channel.connection or nil
    if not broker.queues[name] then
      create(channel, new)
    end
    local current, subject = channel:queue(name), named("queue", name)
    require_equal(subject, "durable", new.durable, current.durable)
    require_equal(subject, "auto_delete", new.auto_delete, current.auto_delete)
    for _, key in ipairs(arguments.COMPARED) do
      require_equal(subject, key, new.arguments[key], current.arguments[key])
    end
    require_equal(
      subject,
      "x-queue-type",
      new.quorum and "quorum" or "classic",
      current.quorum and "quorum" or "classic"
    )
  end
  local queue = channel:queue(name)
  if not queue.quorum then
    queue:renew()
  end
  if queue.doubtful then
    return { queue = name, message_count = 0, consumer_count = 0 }
  end
  return { queue = name, message_count = queue:depth(), consumer_count = #queue.consumers }
end

declarations["queue.bind"] = function(channel, fields)
  channel:exchange(fields.exchange or ""):bind(channel:queue(fields.queue), fields.routing_key or "")
end

declarations["queue.unbind"] = function(channel, fields)
  local exchange, queue = channel.broker.exchanges[fields.exchange], channel.broker.queues[fields.queue]
  if exchange and queue then
    exchange:unbind(queue, fields.routing_key or "")
  end
end

declarations["queue.purge"] = function(channel, fields)
  return { message_count = channel:queue(fields.queue):purge() }
end

declarations["queue.delete"] = function(channel, fields)
  local queue = channel.broker.queues[fields.queue] and channel:queue(fields.queue)
  if queue and queue.quorum and (fields.if_unused or fields.if_empty) then
    refuse(540, "cannot delete %s. Quorum queues support no if-unused or if-empty", named("queue", queue.name))
  elseif queue and fields.if_unused and queue.consumers[1] then
    refuse(406, "%s in use", named("queue", queue.name))
  elseif queue and fields.if_empty and queue:depth() > 0 then
    refuse(406, "%s not empty", named("queue", queue.name))
  end
  return { message_count = channel.broker:delete_queue(fields.queue) }
end

return declarations
