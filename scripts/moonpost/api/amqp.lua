-- `moonpost.amqp`: the broker as it is, with none of the guarantees of `send` and the consumers.

local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local native = require "moonpost.native"
local outage = require "moonpost.app.outage"
local outgoing = require "moonpost.message.outgoing"
local running = require "moonpost.api.running"
local schema = require "moonpost.app.schema"
local task = require "moonpost.async.task"
local tasks = require "moonpost.api.tasks"

local name, boolean, fields = schema.text(0, 255), schema.of_type "boolean", schema.of_type "table"
local check_publish = schema.record {
  exchange = { name, default = "" },
  routing_key = { name, default = "" },
  body = { schema.of_type "string", default = "" },
  properties = { fields, default = {} },
}
local check_queue =
  schema.record { durable = { boolean, default = true }, passive = { boolean }, arguments = { fields } }
local check_exchange = schema.record {
  type = { name, default = "topic" },
  durable = { boolean, default = true },
  passive = { boolean },
  arguments = { fields },
}
local check_consume = schema.record { prefetch = { schema.integer(1, 65535), default = 32 } }

---@class moonpost.RawMessage
---@field exchange string
---@field routing_key string
---@field redelivered boolean
---@field properties moonpost.Properties Empty if they won't decode.
---@field body string

local amqp = {}

---A header value of a chosen AMQP type, such as `typed("T", os.time())` for a timestamp.
amqp.typed = native.amqp.typed

---Does something on a channel of its own, so that a refusal closes no other.
---@generic T
---@param fn fun(channel: moonpost.Channel): T?, moonpost.Error?
---@return T
local function on_channel(fn)
  local scope, worker = running "moonpost.amqp"
  local broker = worker:service "broker" --[[@as moonpost.Broker]]
  local _ <close> = outage.watch(scope, broker:link_for())
  return errors.check(broker:on_channel(worker:deadline(), fn))
end

---@param method string
---@param given table
---@return table answer
local function call(method, given)
  return on_channel(function(channel)
    return channel:call(method, given)
  end)
end

---@param exchange string
---@param options? { type?: string, durable?: boolean, passive?: boolean, arguments?: table } A durable topic exchange by default.
function amqp.declare_exchange(exchange, options)
  local given = check_exchange(options or {}, "amqp.declare_exchange")
  given.exchange = name(exchange, "amqp.declare_exchange")
  call("exchange.declare", given)
end

---@param queue string
---@param options? { durable?: boolean, passive?: boolean, arguments?: table } Durable by default.
---@return { queue: string, messages: integer, consumers: integer }
function amqp.declare_queue(queue, options)
  local given = check_queue(options or {}, "amqp.declare_queue")
  given.queue = name(queue, "amqp.declare_queue")
  local answer = call("queue.declare", given)
  return { queue = answer.queue, messages = answer.message_count, consumers = answer.consumer_count }
end

---@param queue string
---@param exchange string
---@param pattern string
function amqp.bind(queue, exchange, pattern)
  call(
    "queue.bind",
    { queue = name(queue, "queue"), exchange = name(exchange, "exchange"), routing_key = name(pattern, "pattern") }
  )
end

---@param queue string
---@param exchange string
---@param pattern string
function amqp.unbind(queue, exchange, pattern)
  call(
    "queue.unbind",
    { queue = name(queue, "queue"), exchange = name(exchange, "exchange"), routing_key = name(pattern, "pattern") }
  )
end

---@param queue string
---@return integer purged
function amqp.purge(queue)
  return call("queue.purge", { queue = name(queue, "amqp.purge") }).message_count
end

---@param queue string
function amqp.delete_queue(queue)
  call("queue.delete", { queue = name(queue, "amqp.delete_queue") })
end

---@param exchange string
function amqp.delete_exchange(exchange)
  call("exchange.delete", { exchange = name(exchange, "amqp.delete_exchange") })
end

---Publishes, mandatory and by default persistent, and waits for the confirm. A nack or a return raises.
---@param message { exchange?: string, routing_key?: string, body?: string, properties?: moonpost.Properties }
function amqp.publish(message)
  local scope, worker = running "moonpost.amqp"
  local given, properties = check_publish(message, "amqp.publish"), { delivery_mode = 2 }
  for key, value in pairs(given.properties) do
    properties[key] = value
  end
  outgoing.body(worker.app, given.body)
  local encoded, reason = native.amqp.encode_properties(properties, worker.app.limits.nesting)
  given.properties = encoded or errors.raise("invalid", "amqp.publish: %s", reason)
  local broker = worker:service "broker" --[[@as moonpost.Broker]]
  local _ <close> = outage.watch(scope, broker:link_for(true))
  local _, err = broker:publish(given, worker:deadline())
  if err then
    scope.uncertain = scope.uncertain or err.uncertain
    error(err, 0)
  end
end

---@param delivery moonpost.Delivery
---@return moonpost.RawMessage
local function raw_message(delivery)
  return {
    redelivered = delivery.redelivered,
    exchange = delivery.exchange,
    routing_key = delivery.routing_key,
    properties = native.amqp.decode_properties(delivery.properties) or {},
    body = delivery.body,
  }
end

---Takes one message out of a queue, for good.
---@param queue string
---@return moonpost.RawMessage? message Nil if the queue is empty.
function amqp.get(queue)
  return on_channel(function(channel)
    local got, err = channel:call("basic.get", { queue = name(queue, "amqp.get") })
    if got and got.tag then
      channel:ack(got.tag)
      return raw_message(got)
    end
    return nil, err
  end)
end

---Calls `fn` in a task for each message of a queue, through reconnects. The message is acked when `fn` succeeds, and
---goes back to the queue when it fails.
---@param queue string
---@param fn fun(message: moonpost.RawMessage): any, any
---@param options? { prefetch?: integer }
---@return moonpost.Handle handle Cancel it to stop consuming.
function amqp.consume(queue, fn, options)
  local prefetch = check_consume(options or {}, "amqp.consume").prefetch
  name(queue, "amqp.consume")
  schema.callable(fn, "amqp.consume")
  return tasks.spawn(function()
    local scope, worker = running "moonpost.amqp"
    local function take(delivery)
      local fault = faults.outcome(scope.generation:call(scope.generation:scope(), fn, raw_message(delivery)))
      if fault then
        worker.log:error("amqp.consume: " .. fault.text, { queue = queue })
        task.sleep(1)
        delivery.channel:nack(delivery.tag, true)
      else
        delivery.channel:ack(delivery.tag)
      end
    end
    local subscription = worker:subscribe({
      queue = queue,
      prefetch = prefetch,
      fixed = true,
      on_deliver = function(deliveries)
        for _, delivery in ipairs(deliveries) do
          worker.loop:spawn(take, delivery)
        end
      end,
    }, worker:service("broker").consuming)
    local _ <close> = setmetatable({}, {
      __close = function()
        subscription:close()
      end,
    })
    task.wait {}
  end)
end

return amqp
