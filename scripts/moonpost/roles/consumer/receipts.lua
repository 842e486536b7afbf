-- Tells senders that use check delivery which of their messages a consumer has settled, in batches.

local Batch = require "moonpost.async.batch"
local native = require "moonpost.native"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local PROPERTIES = assert(native.amqp.encode_properties { content_type = "application/json", delivery_mode = 2 })

---@class moonpost.ReceiptSender
---@field package worker moonpost.Worker
---@field package consumer string
---@field package batch moonpost.Batch
local Sender = {}
Sender.__index = Sender

---@package
---@param queue string
---@param deliveries moonpost.Delivery[]
function Sender:publish(queue, deliveries)
  local receipts = {}
  for index, delivery in ipairs(deliveries) do
    receipts[index] = { route = text.utf8(delivery.route or delivery.routing_key), id = text.utf8(delivery.id) }
  end
  local body = assert(native.json.encode { consumer = self.consumer, receipts = receipts })
  local _, err = self.worker.publisher:send { exchange = "", routing_key = queue, properties = PROPERTIES, body = body }
  if err then
    -- The sender's check will bring the message back, and the receipt is then sent again.
    self.worker.log:warn("receipts were not delivered: " .. err.message, { consumer = self.consumer, queue = queue })
  end
  for _, delivery in ipairs(deliveries) do
    task.wake(delivery)
  end
end

---@param worker moonpost.Worker
---@param name string
---@return moonpost.ReceiptSender
function Sender.new(worker, name)
  local self = setmetatable({ worker = worker, consumer = worker.app.name .. "." .. name }, Sender)
  self.batch = Batch.new(worker.loop, function(deliveries)
    local by_queue = {}
    for _, delivery in ipairs(deliveries) do
      by_queue[delivery.receipt_to] = by_queue[delivery.receipt_to] or {}
      table.insert(by_queue[delivery.receipt_to], delivery)
    end
    for _, queue in ipairs(text.keys(by_queue)) do
      worker.loop:spawn(function()
        self:publish(queue, by_queue[queue])
      end)
    end
  end)
  return self
end

---Waits until the broker has the receipt.
---@param delivery moonpost.Delivery
function Sender:send(delivery)
  self.batch:call(delivery)
end

return Sender
