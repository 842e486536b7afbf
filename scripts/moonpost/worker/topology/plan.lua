-- The exchanges, queues and bindings that an app needs, as a list of declarations. It talks to no server.

local duration = require "moonpost.duration"
local queues = require "moonpost.message.queues"
local text = require "moonpost.text"

-- RabbitMQ 4 drops a quorum message after 21 deliveries. -1 lifts that there, but drops after one on 3.10.
local DELIVERY_LIMIT = 2000000000

---@class moonpost.Declaration
---@field method string
---@field fields table
---@field title string
---@field item? moonpost.InventoryItem What the ledger remembers of it, so that it is not left behind.

local plan = {}

---The type is always stated, since a vhost may have a default of its own.
---@param name string
---@param queue_type string
---@param extra? table
---@return moonpost.Declaration
local function queue(name, queue_type, extra)
  local arguments = { ["x-queue-type"] = queue_type }
  arguments["x-delivery-limit"] = queue_type == "quorum" and DELIVERY_LIMIT or nil
  for key, value in pairs(extra or {}) do
    arguments[key] = value
  end
  return {
    method = "queue.declare",
    fields = { queue = name, durable = true, arguments = arguments },
    title = "queue " .. name,
    item = { kind = "queue", queue = name },
  }
end

---Always a quorum queue, since only those dead-letter at least once; and only with `reject-publish`.
---@param target string
---@param seconds number
---@return moonpost.Declaration
function plan.wait_queue(target, seconds)
  local declaration = queue(queues.wait(target, seconds), "quorum", {
    ["x-message-ttl"] = duration.milliseconds(seconds),
    ["x-dead-letter-exchange"] = "",
    ["x-dead-letter-routing-key"] = target,
    ["x-dead-letter-strategy"] = "at-least-once",
    ["x-overflow"] = "reject-publish",
  })
  declaration.item.kind, declaration.item.target = "wait", target
  return declaration
end

---@param method "queue.bind"|"queue.unbind"
---@param item moonpost.InventoryItem
---@return moonpost.Declaration
function plan.binding(method, item)
  return {
    method = method,
    fields = { queue = item.queue, exchange = item.exchange, routing_key = item.pattern },
    title = ("binding %s -> %s (%s)"):format(item.exchange, item.queue, item.pattern),
    item = item,
  }
end

---@param app moonpost.AppSpec
---@param with_waits? boolean Workers declare a wait queue on first use, as each costs the broker a Raft group.
---@return moonpost.Declaration[] declarations Bindings come last, so that a refused queue leaves the routing as it was.
function plan.of(app, with_waits)
  local all, bindings, seen = {}, {}, {}
  local function add(declaration)
    if not seen[declaration.title] then
      seen[declaration.title], all[#all + 1] = true, declaration
    end
  end
  local function add_waits(target, waits)
    for _, seconds in ipairs(with_waits and waits or {}) do
      if seconds > 0 then
        add(plan.wait_queue(target, seconds))
      end
    end
  end
  for _, name in ipairs(text.keys(app.exchanges)) do
    local exchange = app.exchanges[name]
    local fields = { exchange = name, type = exchange.type, durable = true, passive = not exchange.declare }
    add { method = "exchange.declare", fields = fields, title = "exchange " .. name }
  end
  for index, purpose in ipairs(queues.OWN) do
    if index == 1 or app.checked then
      add(queue(queues.name(app.name, purpose), app.queue_type))
    end
  end
  for _, name in ipairs(text.keys(app.routes)) do
    add_waits(queues.name(app.name, "checks"), app.routes[name].check_after)
  end
  for _, name in ipairs(text.keys(app.consumers)) do
    local consumer = app.consumers[name]
    local declaration = queue(consumer.queue, consumer.queue_type, consumer.arguments)
    declaration.fields.passive = not consumer.declare
    declaration.item.consumer, declaration.item.foreign = name, not consumer.declare or nil
    add(declaration)
    add_waits(consumer.queue, consumer.retry_in ~= "ledger" and consumer.retry or nil)
    for _, binding in ipairs(consumer.bindings) do
      local item = { kind = "binding", queue = consumer.queue, exchange = binding.exchange, pattern = binding.pattern }
      bindings[#bindings + 1] = plan.binding("queue.bind", item)
    end
  end
  return table.move(bindings, 1, #bindings, #all + 1, all)
end

return plan
