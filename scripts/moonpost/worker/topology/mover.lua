-- Uses queues that no subscription reads: touches one so that it does not expire, or moves its messages to another.

local Condition = require "moonpost.async.condition"
local Headers = require "moonpost.message.headers"

local BATCH, ARRIVAL_SECONDS, CONFIRM_SECONDS, HEADER_DEPTH = 16, 1, 10, 255
local NO_CREDIT = { ["x-credit"] = { credit = 0, drain = false } }

---@class moonpost.Mover
---@field private loop moonpost.Loop
---@field private amqp moonpost.Amqp
---@field private publisher moonpost.Publisher
local Mover = {}
Mover.__index = Mover

---@param loop moonpost.Loop
---@param amqp moonpost.Amqp
---@param publisher moonpost.Publisher
---@return moonpost.Mover
function Mover.new(loop, amqp, publisher)
  return setmetatable({ loop = loop, amqp = amqp, publisher = publisher }, Mover)
end

---Subscribes until `count` messages have come, or for a moment, and cancels.
---@param channel moonpost.Channel
---@param queue string
---@param count integer
---@param arguments? table
---@return moonpost.Delivery[] deliveries Closing the channel puts back those that are not acked.
---@return moonpost.Error?
local function take(channel, queue, count, arguments)
  local deliveries, arrived = {}, Condition.new()
  function channel.on_deliver(more)
    table.move(more, 1, #more, #deliveries + 1, deliveries)
    arrived:notify()
  end
  channel:post("basic.qos", { prefetch_count = math.max(1, count) })
  local answer, err = channel:call("basic.consume", { queue = queue, arguments = arguments })
  if answer then
    arrived:await(function()
      return #deliveries >= count
    end, ARRIVAL_SECONDS)
    channel:call("basic.cancel", { consumer_tag = answer.consumer_tag })
  end
  return deliveries, err
end

---Publishes a copy of each delivery, and acks those whose copy is confirmed.
---@private
---@param channel moonpost.Channel
---@param deliveries moonpost.Delivery[]
---@param target string
---@return integer passed
function Mover:pass_on(channel, deliveries, target)
  local copies, tries, passed = {}, {}, 0
  for index, delivery in ipairs(deliveries) do
    Headers.read(delivery, HEADER_DEPTH)
    copies[index] = Headers.copy(delivery, target)
    tries[index] = self.publisher:begin(copies[index])
  end
  local deadline = self.loop.now() + CONFIRM_SECONDS
  for index, delivery in ipairs(deliveries) do
    if self.publisher:send(copies[index], deadline, tries[index]) then
      channel:ack(delivery.tag)
      passed = passed + 1
    end
  end
  return passed
end

---Moves some of a queue's messages. It takes none while they could not be published, since putting one back counts
---toward a delivery limit.
---@param queue string
---@param target string
---@param ready integer How many the queue holds.
---@return integer moved
function Mover:move(queue, target, ready)
  local channel <close> = self.publisher:usable() and self.amqp:channel(0) or nil
  return channel and self:pass_on(channel, take(channel, queue, math.min(ready, BATCH)), target) or 0
end

---A policy's `expires` deletes a quorum queue, with its messages, unless it has had a consumer in that time: neither a
---publish nor a declaration counts. RabbitMQ 3 allows a consumer without credit. RabbitMQ 4 delivers one message.
---@param queue string
---@param ready? integer For a work queue. That message then goes to the back as a copy, since a delivery limit would
---drop one that is put back too often. In a wait queue, the limit only sends it on early.
---@return moonpost.Error?
function Mover:touch(queue, ready)
  local channel <close>, unavailable = self.amqp:channel(0)
  if not channel then
    return unavailable
  elseif channel.connection:major_version() == 3 then
    return select(2, take(channel, queue, 0, NO_CREDIT))
  elseif ready then
    if not self.publisher:usable() then
      return nil
    end
    local deliveries, err = take(channel, queue, math.min(ready, 1))
    self:pass_on(channel, deliveries, queue)
    return err
  end
  return select(2, channel:call("basic.get", { queue = queue }))
end

---For a queue that keeps order, whose message is put back all the same. There is no cancel, so the broker counts this
---consumer until it has that message back, and the next reader waits for that.
---@param queue string
function Mover:touch_in_order(queue)
  local channel <close> = self.amqp:channel(0)
  if channel then
    function channel.on_deliver() end
    channel:post("basic.qos", { prefetch_count = 1 })
    channel:call(
      "basic.consume",
      { queue = queue, arguments = channel.connection:major_version() == 3 and NO_CREDIT or nil }
    )
  end
end

return Mover
