-- Confirmed publishing that outlives channels and connections, with a bound on what is unconfirmed.

local Condition = require "moonpost.async.condition"
local Confirms = require "moonpost.clients.amqp.confirms"
local errors = require "moonpost.errors"
local task = require "moonpost.async.task"

-- Enough to keep a broker busy; more only makes its queues, and our memory, grow.
local MAX_UNCONFIRMED, STALL_SECONDS = 1000, 1
local RENEW_SECONDS = 0.5

---@class moonpost.Publisher
---@field link moonpost.Link
---@field count integer Messages whose outcome is open.
---@field bytes integer
---@field max_bytes integer
---@field changed moonpost.Condition After the channel or the broker's state changed, or nothing is unconfirmed.
---@field package room moonpost.Condition
---@field package stall? moonpost.Timer
---@field package stalled? boolean
---@field package moved? boolean
---@field package loop moonpost.Loop
---@field package amqp moonpost.Amqp
---@field package topology moonpost.Topology
---@field package confirms? moonpost.Confirms
---@field package opened_at? number
---@field package suspects moonpost.Publish[]
---@field package probing? boolean
---@field package started? boolean
---@field package freeing? boolean
local Publisher = {}
Publisher.__index = Publisher

---@param loop moonpost.Loop
---@param amqp moonpost.Amqp A connection for publishing alone, since a blocked one could not ack.
---@param topology moonpost.Topology
---@param max_bytes integer
---@return moonpost.Publisher
function Publisher.new(loop, amqp, topology, max_bytes)
  return setmetatable({
    loop = loop,
    amqp = amqp,
    link = amqp.link,
    topology = topology,
    max_bytes = max_bytes,
    count = 0,
    bytes = 0,
    suspects = {},
    changed = Condition.new(),
    room = Condition.new(),
  }, Publisher)
end

---@package
function Publisher:offer_room()
  self.freeing, self.stalled, self.moved = false, false, true
  for _ = 1, self.bytes < self.max_bytes and MAX_UNCONFIRMED - self.count or 0 do
    if not self.room:notify() then
      break
    end
  end
  if self.count == 0 then
    self.changed:notify_all()
  end
end

---@package
---@param message moonpost.Publish
---@param outcome moonpost.Outcome
---@param reason? string
function Publisher:settle(message, outcome, reason)
  if outcome == "unknown" then
    self.suspects[#self.suspects + 1] = message
    if not self.probing then
      self.probing = true
      self.loop:spawn(self.probe, self)
    end
    return
  elseif outcome == "refused" then
    self.topology:repair()
  end
  self.count, self.bytes = self.count - 1, self.bytes - #message.body
  if not self.freeing then
    self.freeing = true
    self.loop:defer(self.offer_room, self)
  end
  message.settled(message, outcome, reason)
end

---After a channel error, sends each unconfirmed message alone, so that only the one that caused it is charged.
---@package
function Publisher:probe()
  local waiter, confirms = {}, nil
  self.topology:declare()
  while self.suspects[1] do
    local message, connection = table.remove(self.suspects, 1), self.amqp.connection
    if not confirms or confirms.channel.closed then
      local channel = connection and connection:channel()
      confirms = channel
        and Confirms.new(channel, function(_, outcome, reason)
          task.wake(waiter, outcome, reason)
        end)
    end
    local outcome, reason = "away", nil
    if confirms then
      confirms:publish(message)
      outcome, reason = task.wait(waiter)
    end
    self:settle(message, outcome == "unknown" and "refused" or outcome, reason)
  end
  self.probing = false
  if confirms then
    confirms.channel:close()
  end
end

---Makes a new channel the one that publishes.
---@package
---@param connection moonpost.AmqpConnection
---@return boolean opened
function Publisher:open_channel(connection)
  local channel = connection:channel()
  if not channel then
    return false
  end
  local confirms = Confirms.new(channel, function(message, outcome, reason)
    self:settle(message, outcome, reason)
  end)
  local report_pending = channel.on_close --[[@as function]]
  function channel.on_close(reason)
    self.confirms = self.confirms ~= confirms and self.confirms or nil
    report_pending(reason)
    self.link.changed:notify_all()
  end
  self.confirms, self.opened_at = confirms, self.loop.now()
  return true
end

---@package
function Publisher:maintain()
  local failures = 0
  while self.amqp:connected() do
    -- The topology comes first: a publish to an exchange that a restart has lost would cost an attempt.
    local _, err = self.topology:declare()
    local connection = self.amqp.connection
    if connection and not (err and err.code == "unavailable") and self:open_channel(connection) then
      failures = 0
      while self.confirms do
        self.changed:notify_all()
        self.room:notify_all()
        self.link.changed:wait()
      end
      self.changed:notify_all()
      self.room:notify_all()
    else
      failures = failures + 1
      self.link:back_off(failures)
    end
  end
end

function Publisher:start()
  if not self.started then
    self.started = true
    self.loop:spawn(self.maintain, self)
  end
end

---Whether a publish would reach the broker now.
---@return boolean
function Publisher:usable()
  return self.confirms ~= nil and not self.link.trouble
end

---@param urgent? boolean For a message that cannot wait for room, while those that can keep the count at its bound.
---@return boolean
function Publisher:has_room(urgent)
  return self.count < (urgent and 4 or 1) * MAX_UNCONFIRMED and self.bytes < self.max_bytes
end

---@package
function Publisher:look_for_stall()
  self.stall, self.stalled = nil, not self.moved
  self.room:notify_all()
end

---Waits for room as long as the broker keeps confirming.
---@return boolean room False if the broker is away, blocked or stalled.
function Publisher:await_room()
  while self.confirms and not self.link.trouble do
    if self.count < MAX_UNCONFIRMED and self.bytes < self.max_bytes then
      return true
    elseif self.stalled then
      break
    elseif not self.stall then
      self.stall, self.moved = self.loop:after(STALL_SECONDS, self.look_for_stall, self), false
    end
    self.room:wait()
  end
  return false
end

---Does not wait. The message's `settled` is called once, never with "unknown".
---@param message moonpost.Publish
function Publisher:publish(message)
  local confirms = self.confirms
  -- On RabbitMQ 3.10, a channel that first meets a quorum queue while its leader is dead can nack for ever after.
  if confirms and confirms.nacked and self.loop.now() - self.opened_at >= RENEW_SECONDS then
    if self:open_channel(confirms.channel.connection) then
      confirms:retire()
      confirms = self.confirms
    end
  end
  if confirms then
    self.count, self.bytes = self.count + 1, self.bytes + #message.body
    confirms:publish(message)
  else
    message.settled(message, "away")
  end
end

---@param message table
---@param outcome moonpost.Outcome
---@param reason? string
local function wake(message, outcome, reason)
  message.outcome, message.reason = outcome, reason
  task.wake(message)
end

---Publishes without waiting, for a caller that passes the result to `send` later.
---@param message moonpost.Publish
---@return table try
function Publisher:begin(message)
  local try = { exchange = message.exchange, routing_key = message.routing_key, settled = wake }
  try.properties, try.body = message.properties, message.body
  self:publish(try)
  return try
end

---Publishes and waits for the confirm, through outages.
---@param message moonpost.Publish
---@param deadline? number
---@param try? table From `begin`.
---@return true?
---@return moonpost.Error? err Of code "refused", or "unavailable" once the deadline has passed.
function Publisher:send(message, deadline, try)
  self:start()
  local now = self.loop.now
  while true do
    local seconds, outcome = deadline and deadline - now(), try and try.outcome
    if outcome == "confirmed" then
      return true
    elseif try and outcome == "refused" then
      return nil, errors.new("refused", "RabbitMQ refused the message: " .. try.reason)
    elseif seconds and seconds <= 0 then
      break
    elseif try and not outcome then
      task.wait(try, seconds)
    elseif not self:usable() then
      self.changed:wait(seconds)
    elseif not self:has_room() then
      self.room:wait(seconds)
    else
      try = self:begin(message)
    end
  end
  local trouble = self.link.trouble
  return nil,
    errors.new(
      "unavailable",
      trouble and trouble.message or "RabbitMQ did not confirm in time",
      { uncertain = try ~= nil }
    )
end

return Publisher
