-- Works through one of Moonpost's own queues: each message gets a task, and is acked when that task has passed it on.

local Subscription = require "moonpost.clients.amqp.subscription"
local native = require "moonpost.native"
local queues = require "moonpost.message.queues"
local wire = require "moonpost.message.wire"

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
  self.subscription = Subscription.new(worker, self.queue, PREFETCH, function(channel, tag, _, _, _, properties, body)
    self.active = self.active + 1
    worker.loop:spawn(function()
      local defect = handle(body)
      if defect then
        self:set_aside(properties, body, defect)
      end
      if defect ~= false then
        channel:ack(tag)
      end
      self.active, self.handled = self.active - 1, self.handled + 1
    end)
  end)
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
  local notice = { stage = "publish", id = id, digest = wire.identity(self.queue, id), error = reason }
  self.worker.log:error(reason, { id = id })
  self.worker.failures:store(notice, wire.parcel(notice, properties, body))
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
  return self.active == 0
end

return OwnQueue
