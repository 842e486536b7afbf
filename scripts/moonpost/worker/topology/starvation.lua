-- Finds the subscriptions that the broker has stopped serving without a word, and has them subscribe again.

local task = require "moonpost.async.task"
local text = require "moonpost.text"

---@class moonpost.Starvation
---@field private log moonpost.Log
---@field private amqp moonpost.Amqp
---@field private topology moonpost.Topology
---@field private starved table<string, integer> For each queue, its subscription's deliveries when it was found so.
local Starvation = {}
Starvation.__index = Starvation

---@param log moonpost.Log
---@param amqp moonpost.Amqp
---@param topology moonpost.Topology
---@return moonpost.Starvation
function Starvation.new(log, amqp, topology)
  return setmetatable({ log = log, amqp = amqp, topology = topology, starved = {} }, Starvation)
end

---@private
---@param queue string
---@return boolean possible Whether the queue may serve a single active consumer, while the others stand by.
function Starvation:may_stand_by(queue)
  for _, consumer in pairs(self.topology.app.consumers) do
    if consumer.queue == queue then
      return not consumer.declare or (consumer.arguments or {})["x-single-active-consumer"] == true
    end
  end
  return false
end

---@private
---@param queue string
---@param is_idle fun(): boolean
function Starvation:judge(queue, is_idle)
  local subscription, before = self.topology.subscriptions[queue], self.topology.depths[queue]
  local depth = before and before.messages > 0 and self.topology:depth(queue, true)
  local connection = self.amqp.connection
  if not (connection and is_idle()) or (depth and depth.doubtful) then
    return
  elseif depth and depth.messages > 0 and not (depth.consumers > 1 and self:may_stand_by(queue)) then
    if self.starved[queue] ~= subscription.received then
      local fields = { queue = queue, ready = depth.messages }
      self.log:warn("a consumer gets nothing although its queue is not empty; subscribing again", fields)
    end
    self.starved[queue] = subscription.received
    return subscription:renew()
  end
  self.starved[queue] = before and before.consumers == 0 and self.starved[queue] or nil
  -- When a quorum queue is deleted and declared again at once, RabbitMQ 3 subscribes us to the new one by itself, and
  -- then keeps what it delivers. No count shows that, so a subscription that is idle is renewed in any case.
  if connection:major_version() == 3 then
    subscription:renew()
  end
end

---Call it after the topology was declared, which counts the queues.
---@param seconds number For how long a subscription must get nothing.
function Starvation:look(seconds)
  local subscriptions, tests = self.topology.subscriptions, {}
  for queue, subscription in pairs(subscriptions) do
    local received = subscription.received
    local function is_idle()
      return subscription:taking() and subscription:in_hand() == 0 and subscription.received == received
    end
    tests[queue] = is_idle() and is_idle or nil
  end
  task.wait({}, seconds, true)
  for _, queue in ipairs(text.keys(tests)) do
    if tests[queue]() then
      self:judge(queue, tests[queue])
    end
  end
end

---@return string[] queues Those whose subscription has had no delivery since it was found starved.
function Starvation:queues()
  local queues = {}
  for _, queue in ipairs(text.keys(self.starved)) do
    local subscription = self.topology.subscriptions[queue]
    local starved = subscription.wanted and subscription.received == self.starved[queue]
    queues[#queues + 1] = starved and text.utf8(queue) or nil
  end
  return queues
end

return Starvation
