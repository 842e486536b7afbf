-- One AMQP channel: methods that wait for their answer, and acks gathered per turn. Tags die with their channel.

local errors = require "moonpost.errors"
local task = require "moonpost.async.task"

local ANSWER_SECONDS = 30

---A message from a queue. The consumer adds what it learns of it: see roles/consumer.lua.
---@class moonpost.Delivery
---@field channel moonpost.Channel
---@field tag integer
---@field redelivered boolean
---@field exchange string
---@field routing_key string
---@field properties string Encoded.
---@field body string

---@class moonpost.Channel
---@field number integer
---@field connection moonpost.AmqpConnection
---@field closed? moonpost.Error Of code "refused" if the broker closed it over something that we asked.
---@field highest integer The tag of the last delivery.
---@field settled integer How many deliveries were acked or nacked.
---@field on_deliver? fun(deliveries: moonpost.Delivery[], largest: integer)
---@field on_confirm? fun(tag: integer, multiple: boolean, accepted: boolean)
---@field on_return? fun(reason: string, exchange: string, routing_key: string, properties: string, body: string)
---@field on_cancel? fun()
---@field on_close? fun(err: moonpost.Error)
---@field private waiters moonpost.Waiter[]
---@field private unsettled table<integer, integer> The size of each delivery's properties and body.
---@field private lowest integer No tag below this is unsettled.
---@field private acks integer[] Those that are not yet sent.
---@field private holding? boolean
---@field private arrived moonpost.Delivery[] Those that are not yet handed over.
local Channel = {}
Channel.__index = Channel

---@param connection moonpost.AmqpConnection
---@param number integer
---@return moonpost.Channel
function Channel.new(connection, number)
  return setmetatable({
    connection = connection,
    number = number,
    waiters = {},
    unsettled = {},
    lowest = 1,
    highest = 0,
    settled = 0,
    acks = {},
    arrived = {},
  }, Channel)
end

---Sends a method without waiting for its answer.
---@param method string
---@param fields? table
---@return moonpost.Waiter?
---@return moonpost.Error?
function Channel:post(method, fields)
  if self.closed then
    return nil, self.closed
  end
  local sent, reason = self.connection.socket:send(self.number, method, fields)
  if not sent then
    return nil, errors.new("invalid", ("%s: %s"):format(method, reason))
  end
  local waiter = {}
  self.waiters[#self.waiters + 1] = waiter
  return waiter
end

---@param method string
---@param fields? table
---@return table? answer
---@return moonpost.Error?
function Channel:call(method, fields)
  local waiter, unsent = self:post(method, fields)
  if not waiter then
    return nil, unsent
  end
  local answer, err = task.wait(waiter, ANSWER_SECONDS)
  while err == "timeout" and self.connection.full do
    answer, err = task.wait(waiter, ANSWER_SECONDS)
  end
  if err == "timeout" then
    self.connection:drop(("no answer to %s within %ds"):format(method, ANSWER_SECONDS))
    return nil, self.closed or self.connection.closed
  end
  return answer, err
end

---@param fields table
function Channel:answered(fields)
  local waiter = table.remove(self.waiters, 1)
  if waiter then
    task.wake(waiter, fields)
  end
end

---@param tag integer
---@param redelivered boolean
---@param exchange string
---@param routing_key string
---@param properties string
---@param body string
---@return boolean first Of those that wait for `hand_over`.
function Channel:received(tag, redelivered, exchange, routing_key, properties, body)
  local arrived = self.arrived
  local count = #arrived + 1
  -- With more than eight fields the table has room for what the consumer adds, and is not rehashed.
  arrived[count] = {
    channel = self,
    tag = tag,
    redelivered = redelivered,
    exchange = exchange,
    routing_key = routing_key,
    properties = properties,
    body = body,
    id = nil,
    digest = nil,
  } --[[@as any]]
  return count == 1
end

---Hands over what was received: to the subscription, or else as the answer to `basic.get`.
function Channel:hand_over()
  local arrived, unsettled, bytes, largest = self.arrived, self.unsettled, 0, 0
  self.arrived = {}
  if self.closed then
    return
  end
  for index = 1, #arrived do
    local delivery = arrived[index]
    local size = #delivery.properties + #delivery.body
    unsettled[delivery.tag], bytes, largest = size, bytes + size, size > largest and size or largest
  end
  self.highest, self.connection.bytes = arrived[#arrived].tag, self.connection.bytes + bytes
  if self.on_deliver then
    self.on_deliver(arrived, largest)
  else
    self:answered(arrived[1])
  end
end

---@param first integer
---@return integer count Of the deliveries from this tag on that the broker has not been told of.
function Channel:unacked_from(first)
  local count = 0
  for tag in pairs(self.unsettled) do
    count = count + (tag >= first and 1 or 0)
  end
  for _, tag in ipairs(self.acks) do
    count = count + (tag >= first and 1 or 0)
  end
  return count
end

---@param holding boolean Whether acks are kept from the broker for now.
function Channel:hold_acks(holding)
  self.holding = holding
  self:end_turn()
end

---@private
function Channel:end_turn()
  if not self.holding then
    self:flush_acks()
  end
end

---Waits until the broker has read the acks so far.
function Channel:sync()
  self:flush_acks()
  self:call("basic.qos", { prefetch_count = 1 }) -- It applies only to a later consumer, which sets its own.
end

---One multiple-ack covers the settled prefix; tags beyond a delivery that is still in hand are acked singly.
function Channel:flush_acks()
  local acks, unsettled, lowest = self.acks, self.unsettled, self.lowest
  if self.closed or not acks[1] then
    return
  end
  self.acks = {}
  self.connection:weigh()
  local highest = self.highest
  while lowest <= highest and not unsettled[lowest] do
    lowest = lowest + 1
  end
  self.lowest = lowest
  local socket, prefix = self.connection.socket, 0
  for index = 1, #acks do
    local tag = acks[index]
    if tag > lowest then
      socket:ack(self.number, tag, false)
    elseif tag > prefix then
      prefix = tag
    end
  end
  if prefix > 0 then
    socket:ack(self.number, prefix, true)
  end
end

---@param tag integer
function Channel:ack(tag)
  local acks, unsettled, connection = self.acks, self.unsettled, self.connection
  local size, count = unsettled[tag], #acks + 1
  if size then
    if count == 1 then
      connection.loop:defer(self.end_turn, self)
    end
    acks[count], unsettled[tag] = tag, nil
    connection.bytes, self.settled = connection.bytes - size, self.settled + 1
  end
end

---@param tag integer
---@param requeue boolean
function Channel:nack(tag, requeue)
  local size, connection = self.unsettled[tag], self.connection
  if size then
    self.unsettled[tag], connection.bytes, self.settled = nil, connection.bytes - size, self.settled + 1
    connection.socket:send(self.number, "basic.nack", { delivery_tag = tag, requeue = requeue })
    connection:weigh()
  end
end

---@param err moonpost.Error
function Channel:ended(err)
  if self.closed then
    return
  end
  local connection = self.connection
  for _, size in pairs(self.unsettled) do
    connection.bytes = connection.bytes - size
  end
  self.closed, self.unsettled = err, {}
  connection:weigh()
  for _, waiter in ipairs(self.waiters) do
    task.wake(waiter, nil, err)
  end
  if self.on_close then
    self.on_close(err)
  end
end

---Does not wait. The broker takes back what is still unsettled.
function Channel:close()
  if not self.closed then
    self:flush_acks()
    self.connection.socket:send(self.number, "channel.close", { reply_code = 200 })
    self:ended(errors.new("unavailable", "the channel was closed"))
  end
end

Channel.__close = Channel.close

return Channel
