-- The replies to this process's `moonpost.request` calls. They come to an exclusive queue, which goes with the connection.

local native = require "moonpost.native"
local task = require "moonpost.async.task"

local PREFETCH = 64

---@class moonpost.Requests
---@field queue string
---@field subscription moonpost.Subscription
---@field package callers table<string, moonpost.Caller> By correlation id.
local Requests = {}
Requests.__index = Requests

---@class moonpost.Caller
---@field reply? moonpost.Delivery

---@param worker moonpost.Worker
---@param queue string
---@return moonpost.Requests
function Requests.open(worker, queue)
  local self, amqp = setmetatable({ queue = queue, callers = {} }, Requests), worker.amqp
  self.subscription = worker:subscribe {
    queue = queue,
    prefetch = PREFETCH,
    may_read = function()
      local channel <close>, unopened = amqp:channel(0)
      local err = unopened or channel and select(2, channel:call("queue.declare", { queue = queue, exclusive = true }))
      return not err, err
    end,
    on_deliver = function(deliveries)
      for _, delivery in ipairs(deliveries) do
        self:take(delivery)
      end
    end,
  }
  return self
end

---A reply that nobody waits for is late, or has come twice.
---@package
---@param delivery moonpost.Delivery
function Requests:take(delivery)
  local caller = self.callers[(native.amqp.decode_properties(delivery.properties, false, 255) or {}).correlation_id]
  delivery.channel:ack(delivery.tag)
  if caller and not caller.reply then
    caller.reply = delivery
    task.wake(caller)
  end
end

---Waits until the queue is there.
---@param seconds number
---@return boolean
---@return moonpost.Error? obstacle
function Requests:ready(seconds)
  local subscription = self.subscription
  subscription.changed:await(function()
    return subscription.consuming or select(2, subscription:ready())
  end, seconds)
  return subscription.consuming, select(2, subscription:ready())
end

---@param correlation_id string
---@return moonpost.Caller caller For a `<close>` variable. It is woken when it has its reply.
function Requests:expect(correlation_id)
  self.callers[correlation_id] = setmetatable({ task = false }, {
    __close = function()
      self.callers[correlation_id] = nil
    end,
  })
  return self.callers[correlation_id]
end

function Requests:close()
  self.subscription:close()
end

return Requests
