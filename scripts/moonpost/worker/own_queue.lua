-- Works through one of Moonpost's own queues: each message gets a task, and is acked when that task has passed it on.

local Notice = require "moonpost.message.notice"
local identity = require "moonpost.message.identity"
local native = require "moonpost.native"
local queues = require "moonpost.message.queues"

local PREFETCH = 256

---@class moonpost.OwnQueue
---@field queue string
---@field active integer
---@field handled integer
---@field package worker moonpost.Worker
---@field package subscription moonpost.Subscription
local OwnQueue = {}
OwnQueue.__index = OwnQueue

---@param worker moonpost.Worker
---@param purpose string
---@param handle fun(body: string): string|false? Returns a reason if the message makes no sense, or false to leave it with the broker.
---@return moonpost.OwnQueue
function OwnQueue.new(worker, purpose, handle)
  local self =
    setmetatable({ worker = worker, queue = queues.name(worker.app.name, purpose), active = 0, handled = 0 }, OwnQueue)
  local function take(delivery)
    local defect = handle(delivery.body)
    if defect then
      self:set_aside(delivery.properties, delivery.body, defect)
    end
    if defect ~= false then
      delivery.channel:ack(delivery.tag)
    end
    self.active, self.handled = self.active - 1, self.handled + 1
  end
  self.subscription = worker:subscribe {
    queue = self.queue,
    prefetch = PREFETCH,
    on_deliver = function(deliveries)
      self.active = self.active + #deliveries
      for _, delivery in ipairs(deliveries) do
        worker.loop:spawn(take, delivery)
      end
    end,
  }
  return self
end

---Keeps a message that is not ours, or is damaged, in the failed store.
---@package
---@param properties string
---@param body string
---@param defect string
function OwnQueue:set_aside(properties, body, defect)
  local id = native.hex(native.digest(body))
  local reason = ("a message in queue %s cannot be read: %s"):format(self.queue, defect)
  local notice = { stage = "publish", id = id, digest = identity.of(self.queue, id), error = reason }
  notice.properties, notice.body = properties, body
  self.worker.log:error(reason, { id = id })
  self.worker.failures:store(notice, Notice.write(notice))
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
