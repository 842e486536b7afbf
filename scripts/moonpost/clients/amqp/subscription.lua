-- Keeps consuming one queue through reconnects, cancels by the broker and channel errors.

local Condition = require "moonpost.async.condition"

local ACCESS_REFUSED = 403

---@alias moonpost.OnDeliver fun(channel: moonpost.Channel, tag: integer, redelivered: boolean, exchange: string, routing_key: string, properties: string, body: string)

---@class moonpost.Subscription
---@field queue string
---@field consuming boolean
---@field package obstacle? moonpost.Error Why the broker would not let us consume.
---@field changed moonpost.Condition
---@field package worker moonpost.Worker
---@field package prefetch integer
---@field package on_deliver moonpost.OnDeliver
---@field package channel? moonpost.Channel
---@field package tag? string
---@field package wanted boolean
---@field package closed? boolean
local Subscription = {}
Subscription.__index = Subscription

---@return boolean
function Subscription:taking()
  return self.consuming and self.wanted
end

---The broker no longer counts us as a consumer of the queue.
function Subscription:cancelled()
  if self.channel and not self.channel.closed then
    self.worker.log:warn("the broker cancelled our consumer; subscribing again", { queue = self.queue })
    -- The deliveries of a queue that was deleted are void, so the channel goes too.
    self.channel:close()
  end
end

---@package
---@return moonpost.Channel?
---@return moonpost.Error?
function Subscription:open()
  if self.channel and not self.channel.closed then
    return self.channel
  end
  local channel, err = self.worker.amqp:channel(0)
  if not channel then
    return nil, err
  end
  local on_deliver = self.on_deliver
  function channel.on_deliver(tag, redelivered, exchange, routing_key, properties, body)
    if self.wanted then
      on_deliver(channel, tag, redelivered, exchange, routing_key, properties, body)
    else
      channel:nack(tag, true)
    end
  end
  function channel.on_close(reason)
    if self.consuming and reason.code == "refused" then
      self.worker.log:warn(
        "the broker closed our channel; subscribing again: " .. reason.message,
        { queue = self.queue }
      )
    end
    self.consuming = false
    self.changed:notify_all()
  end
  function channel.on_cancel()
    self:cancelled()
  end
  self.channel = channel
  return channel
end

---@package
---@return moonpost.Error?
function Subscription:subscribe()
  local channel, err = self:open()
  if channel then
    channel:post("basic.qos", { prefetch_count = self.prefetch })
    -- A quorum queue still knows a cancelled tag while it has unacked deliveries, so none is used twice.
    self.tag = "moonpost-" .. self.worker:uuid():sub(-12)
    local answer
    answer, err = channel:call("basic.consume", { queue = self.queue, consumer_tag = self.tag })
    self.consuming = answer ~= nil and not channel.closed
    self.worker.topology.subscriptions[self.queue] = self
  end
  return err
end

---@package
function Subscription:maintain()
  local worker, failures, subscribed = self.worker, 0, nil
  while not self.closed and worker.amqp:connected() do
    if self.closed then
      break
    elseif self.wanted and not self.consuming then
      worker.topology:declare(failures == 0)
      subscribed = self.prefetch
      local err = self:subscribe()
      failures = err and failures + 1 or 0
      -- A queue that is gone is declared again, and one without a leader gets one; only a ban is lasting.
      self.obstacle = err and err.reply_code == ACCESS_REFUSED and err or nil
      if err and err.code == "refused" and failures == 2 then
        worker.log:error("cannot consume: " .. err.message, { queue = self.queue })
      end
      self.changed:notify_all()
      if err then
        worker.amqp.link:back_off(failures)
      end
    elseif self.consuming and not (self.wanted and subscribed == self.prefetch) then
      self.channel:call("basic.cancel", { consumer_tag = self.tag })
      self.consuming = false
      self.changed:notify_all()
    else
      self.changed:wait()
    end
  end
  if self.channel then
    self.channel:close()
  end
end

---@param worker moonpost.Worker
---@param queue string
---@param prefetch integer
---@param on_deliver moonpost.OnDeliver Must not wait.
---@param wanted? boolean False starts it suspended.
---@return moonpost.Subscription
function Subscription.new(worker, queue, prefetch, on_deliver, wanted)
  local self = setmetatable({
    worker = worker,
    queue = queue,
    prefetch = prefetch,
    on_deliver = on_deliver,
    wanted = wanted ~= false,
    consuming = false,
    changed = Condition.new(),
  }, Subscription)
  worker.loop:spawn(self.maintain, self)
  return self
end

---Starts or stops taking deliveries. Those in hand can still be acked.
---@param wanted boolean
---@param prefetch? integer
function Subscription:want(wanted, prefetch)
  self.wanted, self.prefetch = wanted, prefetch or self.prefetch
  self.changed:notify_all()
end

---@return boolean
---@return moonpost.Error? obstacle
function Subscription:ready()
  return self.consuming or not self.wanted, self.wanted and self.obstacle or nil
end

---The broker takes back whatever is not yet acked.
function Subscription:close()
  self.closed = true
  if self.channel then
    self.channel:close()
  end
  self:want(false)
end

return Subscription
