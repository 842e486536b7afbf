-- The ways in which a consumer passes a delivery on before it lets go: as a copy, as a pin, or as a receipt.

local Batch = require "moonpost.async.batch"
local Headers = require "moonpost.message.headers"
local Receipt = require "moonpost.message.receipt"
local text = require "moonpost.text"

local DECLARE_SECONDS = 10

---@class moonpost.Handoff
---@field package needs moonpost.ConsumerNeeds
---@field package queue string
---@field package receipts moonpost.Batch
local Handoff = {}
Handoff.__index = Handoff

---@param needs moonpost.ConsumerNeeds
---@param spec moonpost.ConsumerSpec
---@param app_name string
---@param ack fun(delivery: moonpost.Delivery) Called once a delivery's receipt is sent.
---@return moonpost.Handoff
function Handoff.new(needs, spec, app_name, ack)
  local consumer = app_name .. "." .. spec.name
  local function publish(queue, deliveries)
    local _, err = needs.publisher:send(Receipt.write(queue, consumer, deliveries))
    if err then
      -- The sender's check will bring the message back, and the receipt is then sent again.
      needs.log:warn("receipts were not delivered: " .. err.message, { consumer = consumer, queue = queue })
    end
    for _, delivery in ipairs(deliveries) do
      ack(delivery)
    end
  end
  local receipts = Batch.new(needs.loop, function(deliveries)
    local by_queue = {}
    for _, delivery in ipairs(deliveries) do
      by_queue[delivery.receipt_to] = by_queue[delivery.receipt_to] or {}
      table.insert(by_queue[delivery.receipt_to], delivery)
    end
    for _, queue in ipairs(text.keys(by_queue)) do
      needs.loop:spawn(publish, queue, by_queue[queue])
    end
  end)
  return setmetatable({ needs = needs, queue = spec.queue, receipts = receipts }, Handoff)
end

---Tells a sender that uses check delivery that its message is settled, and then has it acked. Does not wait.
---@param delivery moonpost.Delivery
function Handoff:send_receipt(delivery)
  self.receipts:add(delivery)
end

---A message that is to be rejected goes without the id that was made up for it, with which it would pass `require_id`.
---@param delivery moonpost.Delivery
---@param queue string
---@return moonpost.Envelope
local function copy_of(delivery, queue)
  if delivery.anonymous and delivery.defect then
    local message = { routing_key = delivery.routing_key, properties = delivery.properties, body = delivery.body }
    return Headers.copy(message, queue)
  end
  return Headers.copy(delivery, queue)
end

---Puts a copy in the outbox, from which a scanner returns it to the queue after a while.
---@param delivery moonpost.Delivery
---@param seconds number
---@param pin? boolean It stands in for the delivery, and is no retry.
---@return moonpost.Envelope copy
function Handoff:park(delivery, seconds, pin)
  local copy = copy_of(delivery, self.queue)
  copy.retry_of = not pin and delivery.consumer or nil
  copy.delay, copy.at = seconds, self.needs.origin.host.time() + seconds
  self.needs.park(copy)
  return copy
end

---Publishes a copy to the wait queue for this delay, or without one to the back of the consumer's own queue. The outbox
---stands in if the broker refuses it.
---@param delivery moonpost.Delivery
---@param seconds number
function Handoff:republish(delivery, seconds)
  local needs, queue, err = self.needs, self.queue, nil ---@type moonpost.ConsumerNeeds, string?, any
  if seconds > 0 then
    queue, err = needs.wait_queue_for(self.queue, seconds, needs.loop.now() + DECLARE_SECONDS)
  end
  if queue then
    err = select(2, needs.publisher:send(copy_of(delivery, queue)))
  end
  if err then
    needs.events:emit("diverted", delivery, err.message)
    self:park(delivery, seconds)
  end
end

---Returns a delivery that has not started to its queue. That takes a copy, since a requeue counts against the queue's
---delivery limit. But a copy loses its place and a few properties, so where that matters one requeue is spent.
---@param delivery moonpost.Delivery
---@param in_order boolean
function Handoff:give_back(delivery, in_order)
  if delivery.pin then
    self:republish(delivery, 0)
  elseif not delivery.redelivered and (in_order or not Headers.copies_whole(delivery)) then
    delivery.channel:nack(delivery.tag, true)
  elseif not delivery.channel.closed then
    self:republish(delivery, 0)
  end
end

---Makes the id that was made up for a delivery last. A copy with that id waits in the outbox, and the broker's delivery
---is acked, so after a crash the message comes back under the same id and finds its steps.
---@param delivery moonpost.Delivery
---@param seconds number After which a scanner takes its worker for dead.
---@return boolean pinned False if the broker has taken the delivery back.
function Handoff:pin(delivery, seconds)
  local channel, copy = delivery.channel, self:park(delivery, seconds, true)
  if channel.closed then
    self.needs.outbox:forget { copy }
    return false
  end
  delivery.pin = copy
  channel:ack(delivery.tag)
  channel:sync()
  delivery.anonymous = nil
  return true
end

return Handoff
