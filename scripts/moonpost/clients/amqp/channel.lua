-- One AMQP channel: methods that wait for their answer, and acks gathered per turn. Tags die with their channel.

local errors = require "moonpost.errors"
local task = require "moonpost.async.task"

local ANSWER_SECONDS, LARGE_BODY = 30, 16384

---@class moonpost.Channel
---@field number integer
---@field connection moonpost.AmqpConnection
---@field closed? moonpost.Error Of code "refused" if the broker closed it over something that we asked.
---@field on_deliver? fun(tag: integer, redelivered: boolean, exchange: string, routing_key: string, properties: string, body: string)
---@field on_confirm? fun(tag: integer, multiple: boolean, accepted: boolean)
---@field on_return? fun(reason: string, exchange: string, routing_key: string, properties: string, body: string)
---@field on_cancel? fun()
---@field on_close? fun(err: moonpost.Error)
---@field private waiters moonpost.Waiter[]
---@field private unsettled table<integer, integer> The size of each body, if it is a large one; else 0.
---@field private lowest integer No tag below this is unsettled.
---@field private highest integer
---@field private acks integer[]
local Channel = {}
Channel.__index = Channel

---@param connection moonpost.AmqpConnection
---@param number integer
---@return moonpost.Channel
function Channel.new(connection, number)
  return setmetatable(
    { connection = connection, number = number, waiters = {}, unsettled = {}, lowest = 1, highest = 0, acks = {} },
    Channel
  )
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

---@private
---@param bytes integer
function Channel:weigh(bytes)
  if bytes ~= 0 and self.connection.on_weight then
    self.connection.on_weight(bytes)
  end
end

---@param tag integer
---@param size integer Of its body.
function Channel:received(tag, size)
  self.unsettled[tag], self.highest = 0, tag
  if size > LARGE_BODY then
    self.unsettled[tag] = size
    self:weigh(size)
  end
end

---One multiple-ack covers the settled prefix; tags beyond a delivery that is still in hand are acked singly.
function Channel:flush_acks()
  local acks, unsettled, lowest = self.acks, self.unsettled, self.lowest
  if self.closed or not acks[1] then
    return
  end
  self.acks = {}
  while lowest <= self.highest and not unsettled[lowest] do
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
  local acks, size = self.acks, self.unsettled[tag]
  if size and not self.closed then
    if size > 0 then
      self:weigh(-size)
    end
    if not acks[1] then
      self.connection.loop:defer(self.flush_acks, self)
    end
    acks[#acks + 1], self.unsettled[tag] = tag, nil
  end
end

---@param tag integer
---@param requeue boolean
function Channel:nack(tag, requeue)
  if self.unsettled[tag] and not self.closed then
    self:weigh(-self.unsettled[tag])
    self.unsettled[tag] = nil
    self.connection.socket:send(self.number, "basic.nack", { delivery_tag = tag, requeue = requeue })
  end
end

---@param err moonpost.Error
function Channel:ended(err)
  if self.closed then
    return
  end
  self.closed = err
  for _, size in pairs(self.unsettled) do
    self:weigh(-size)
  end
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
