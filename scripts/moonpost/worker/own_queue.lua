-- Works through one of Moonpost's own queues: each message gets a task, and is acked when that task has passed it on.
-- Anyone who can publish can put anything there, so what cannot be handled is set aside in the failed store.

local Notice = require "moonpost.message.notice"
local identity = require "moonpost.message.identity"
local native = require "moonpost.native"
local text = require "moonpost.text"

local PREFETCH, MAX_DEFECT = 256, 1000

---Returns a reason if the message makes no sense, or false to leave it with the broker.
---@alias moonpost.OwnHandler fun(body: string): string|false?
---@alias moonpost.TakeQueue fun(purpose: string, handle: moonpost.OwnHandler): moonpost.OwnQueue

---@class moonpost.OwnQueueNeeds
---@field loop moonpost.Loop
---@field log moonpost.Log
---@field failures moonpost.Failures
---@field subscribe moonpost.Subscribe

---@class moonpost.OwnQueue
---@field queue string
---@field active integer
---@field handled integer
---@field package needs moonpost.OwnQueueNeeds
---@field package handle moonpost.OwnHandler
---@field package subscription moonpost.Subscription
local OwnQueue = {}
OwnQueue.__index = OwnQueue

---@package
---@param delivery moonpost.Delivery
---@param defect string
function OwnQueue:set_aside(delivery, defect)
  local id = native.hex(native.digest(delivery.body))
  local reason = ("a message in queue %s cannot be read: %s"):format(self.queue, text.clip(defect, MAX_DEFECT))
  local notice = { stage = "publish", id = id, digest = identity.of(self.queue, id), error = reason }
  notice.properties, notice.body = delivery.properties, delivery.body
  self.needs.log:error(reason, { id = id })
  self.needs.failures:store(notice, Notice.write(notice))
end

---@package
---@param delivery moonpost.Delivery
function OwnQueue:take(delivery)
  local handled, defect = pcall(self.handle, delivery.body)
  if not handled and defect == "not enough memory" then
    error(defect, 0) -- That is no fault of the message, which the next worker gets.
  elseif defect then
    self:set_aside(delivery, tostring(defect))
  end
  if defect ~= false then
    delivery.channel:ack(delivery.tag)
  end
  self.active, self.handled = self.active - 1, self.handled + 1
end

---@param needs moonpost.OwnQueueNeeds
---@param queue string
---@param handle moonpost.OwnHandler
---@return moonpost.OwnQueue
function OwnQueue.new(needs, queue, handle)
  local self = setmetatable({ needs = needs, queue = queue, handle = handle, active = 0, handled = 0 }, OwnQueue)
  self.subscription = needs.subscribe {
    queue = queue,
    prefetch = PREFETCH,
    on_deliver = function(deliveries)
      self.active = self.active + #deliveries
      for _, delivery in ipairs(deliveries) do
        needs.loop:spawn(self.take, self, delivery)
      end
    end,
  }
  return self
end

---@return boolean
---@return moonpost.Error?
function OwnQueue:ready()
  return self.subscription:ready()
end

function OwnQueue:stop()
  self.subscription:want(false)
end

---@return boolean
function OwnQueue:idle()
  return self.active == 0 and not self.subscription:cancelling()
end

return OwnQueue
