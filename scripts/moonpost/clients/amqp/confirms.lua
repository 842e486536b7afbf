-- Publishes on one channel in confirm mode, and tells for each message how it ended.

local digest = require("moonpost.native").digest
local peek = require("moonpost.native").amqp.peek

---"confirmed"; "refused" by a nack or a return; "away" with the connection; "unknown" after a channel error,
---which any of the unconfirmed messages may have caused.
---@alias moonpost.Outcome "confirmed"|"refused"|"away"|"unknown"

---@class moonpost.Publish
---@field exchange string
---@field routing_key string
---@field properties string Encoded.
---@field body string
---@field optional? boolean If no queue takes it, it counts as confirmed, with the return as the reason.
---@field settled? moonpost.OnSettled

---Hears of messages that have ended alike.
---@alias moonpost.OnSettled fun(messages: any[], outcome: moonpost.Outcome, reason: string?)

---@class moonpost.Confirms
---@field channel moonpost.Channel
---@field nacked? boolean
---@field package retired? boolean
---@field package report moonpost.OnSettled
---@field package pending table<integer, moonpost.Publish>
---@field package confirmed moonpost.Publish[] Those that are reported together at the end of this turn.
---@field package lowest integer
---@field package highest integer
---@field package returns? table<string, { highest: integer, reason: string }>
local Confirms = {}
Confirms.__index = Confirms

---Of the properties only the id counts, since the broker may change the headers of what it returns.
---@param exchange string
---@param routing_key string
---@param properties string
---@param body string
---@return string
local function likeness(exchange, routing_key, properties, body)
  return string.pack("s1s1s1", exchange, routing_key, peek(properties) or "") .. digest(body)
end

---@package
function Confirms:report_confirmed()
  local confirmed = self.confirmed
  if confirmed[1] then
    self.confirmed = {}
    self.report(confirmed, "confirmed")
  end
end

---@package
---@param tag integer
---@param multiple boolean
---@param accepted boolean
function Confirms:confirm(tag, multiple, accepted)
  local pending, returns, confirmed = self.pending, self.returns, self.confirmed
  local earlier, highest = #confirmed, self.highest
  local count = earlier
  for number = multiple and self.lowest or tag, tag < highest and tag or highest do
    local message = pending[number]
    if message then
      pending[number] = nil
      local returned = returns
        and returns[likeness(message.exchange, message.routing_key, message.properties, message.body)]
      if returned and number <= returned.highest then
        self.report({ message }, message.optional and "confirmed" or "refused", returned.reason)
      elseif accepted then
        count = count + 1
        confirmed[count] = message
      else
        self.nacked = true
        self.report({ message }, "refused", "the broker nacked it (is a queue full, or without a leader?)")
      end
    end
  end
  if earlier == 0 and count > 0 then
    self.channel.connection.loop:defer(self.report_confirmed, self)
  end
  local lowest = multiple and math.max(self.lowest, tag + 1) or self.lowest
  while lowest <= self.highest and not pending[lowest] do
    lowest = lowest + 1
  end
  self.lowest = lowest
  if returns then
    for key, returned in pairs(returns) do
      returns[key] = returned.highest >= lowest and returned or nil
    end
    self.returns = next(returns) and returns or nil
  end
  if self.retired then
    self:retire()
  end
end

---Closes the channel as soon as nothing on it is unconfirmed.
function Confirms:retire()
  self.retired = true
  if self.lowest > self.highest then
    self.channel:close()
  end
end

---@param channel moonpost.Channel
---@param report moonpost.OnSettled
---@return moonpost.Confirms
function Confirms.new(channel, report)
  local self = { channel = channel, report = report, pending = {}, confirmed = {}, lowest = 1, highest = 0 }
  setmetatable(self, Confirms)
  function channel.on_confirm(tag, multiple, accepted)
    self:confirm(tag, multiple, accepted)
  end
  -- A return names no tag, so it counts against each unconfirmed message like it: at worst one is sent twice.
  function channel.on_return(reply, exchange, routing_key, properties, body)
    -- RabbitMQ returns a direct reply even when it has delivered it.
    if exchange == "" and routing_key:find "^amq%.rabbitmq%.reply%-to%." then
      return
    end
    local reason = ('no queue is bound to exchange "%s" for "%s" (%s)'):format(exchange, routing_key, reply)
    self.returns = self.returns or {}
    self.returns[likeness(exchange, routing_key, properties, body)] = { highest = self.highest, reason = reason }
  end
  function channel.on_close(err)
    local pending = self.pending
    self.pending = {}
    self:report_confirmed()
    for number = self.lowest, self.highest do
      if pending[number] then
        report({ pending[number] }, err.code == "refused" and "unknown" or "away", err.message)
      end
    end
  end
  channel:post "confirm.select"
  return self
end

---@param messages moonpost.Publish[]
function Confirms:publish(messages)
  local pending, socket, channel = self.pending, self.channel.connection.socket, self.channel.number
  local publish = socket.publish
  for index = 1, #messages do
    local message, number = messages[index], self.highest + 1
    pending[number] = message
    local sent, reason =
      publish(socket, channel, message.exchange, message.routing_key, message.properties, message.body)
    if sent then
      self.highest = number
    else
      pending[number] = nil
      self.report({ message }, "refused", reason)
    end
  end
end

return Confirms
