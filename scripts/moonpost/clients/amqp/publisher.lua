-- Confirmed publishing that outlives channels and connections, with a bound on what is unconfirmed.

local Condition = require "moonpost.async.condition"
local Confirms = require "moonpost.clients.amqp.confirms"
local Queue = require "moonpost.async.queue"
local errors = require "moonpost.errors"
local task = require "moonpost.async.task"

-- Enough to keep a broker busy; more only makes its queues, and our memory, grow.
local MAX_UNCONFIRMED, STALL_SECONDS = 1000, 1
local RENEW_SECONDS = 0.5

---@class moonpost.PublisherHooks
---@field prepare fun(): any, moonpost.Error? Waits until the exchanges and queues should exist.
---@field on_refused fun()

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
---@field package hooks moonpost.PublisherHooks
---@field package confirms? moonpost.Confirms
---@field package opened_at? number
---@field package suspects moonpost.Queue Messages that were unconfirmed at a channel error.
---@field package probing? boolean
---@field package started? boolean
---@field package freeing? boolean
local Publisher = {}
Publisher.__index = Publisher

---@param loop moonpost.Loop
---@param amqp moonpost.Amqp A connection for publishing alone, since a blocked one could not ack.
---@param hooks moonpost.PublisherHooks
---@param max_bytes integer
---@return moonpost.Publisher
function Publisher.new(loop, amqp, hooks, max_bytes)
  return setmetatable({
    loop = loop,
    amqp = amqp,
    link = amqp.link,
    hooks = hooks,
    max_bytes = max_bytes,
    count = 0,
    bytes = 0,
    suspects = Queue.new(),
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
---@param messages moonpost.Publish[]
---@param outcome moonpost.Outcome
---@param reason? string
function Publisher:settle(messages, outcome, reason)
  if outcome == "unknown" then
    for _, message in ipairs(messages) do
      self.suspects:push(message)
    end
    if not self.probing then
      self.probing = true
      self.loop:spawn(self.probe, self)
    end
    return
  elseif outcome == "refused" then
    self.hooks.on_refused()
  end
  if not self.freeing then
    self.freeing = true
    self.loop:defer(self.offer_room, self)
  end
  local first, bytes = 1, 0
  for index = 1, #messages do
    local message, following = messages[index], messages[index + 1]
    bytes = bytes + #message.body
    if not following or following.settled ~= message.settled then
      self.count, self.bytes, bytes = self.count - (index - first + 1), self.bytes - bytes, 0
      message.settled(table.move(messages, first, index, 1, {}), outcome, reason)
      first = index + 1
    end
  end
end

---After a channel error, sends each unconfirmed message alone, so that only the one that caused it is charged.
---@package
function Publisher:probe()
  local waiter, confirms = {}, nil
  self.hooks.prepare()
  while self.suspects.size > 0 do
    local message, connection = self.suspects:pop(), self.amqp.connection
    if not confirms or confirms.channel.closed then
      local channel = connection and connection:channel()
      confirms = channel
        and Confirms.new(channel, function(_, outcome, reason)
          task.wake(waiter, outcome, reason)
        end)
    end
    local outcome, reason = "away", nil
    if confirms then
      confirms:publish { message }
      outcome, reason = task.wait(waiter)
    end
    self:settle({ message }, outcome == "unknown" and "refused" or outcome, reason)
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
  local confirms = Confirms.new(channel, function(messages, outcome, reason)
    self:settle(messages, outcome, reason)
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
    -- This comes first: a publish to an exchange that a restart has lost would cost an attempt.
    local _, err = self.hooks.prepare()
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

---Does not wait.
---@param messages moonpost.Publish[]
---@param settled moonpost.OnSettled Hears of each message once, and never "unknown".
function Publisher:publish(messages, settled)
  local confirms = self.confirms
  -- On RabbitMQ 3.10, a channel that first meets a quorum queue while its leader is dead can nack for ever after.
  if confirms and confirms.nacked and self.loop.now() - self.opened_at >= RENEW_SECONDS then
    if self:open_channel(confirms.channel.connection) then
      confirms:retire()
      confirms = self.confirms
    end
  end
  if not confirms then
    return settled(messages, "away")
  end
  local bytes = 0
  for index = 1, #messages do
    local message = messages[index]
    message.settled, bytes = settled, bytes + #message.body
  end
  self.count, self.bytes = self.count + #messages, self.bytes + bytes
  confirms:publish(messages)
end

---@param tries table[]
---@param outcome moonpost.Outcome
---@param reason? string
local function wake(tries, outcome, reason)
  for _, try in ipairs(tries) do
    try.outcome, try.reason = outcome, reason
    task.wake(try)
  end
end

---Publishes without waiting, for a caller that passes the result to `send` later.
---@param message moonpost.Publish
---@return table try
function Publisher:begin(message)
  local try = { exchange = message.exchange, routing_key = message.routing_key }
  try.properties, try.body = message.properties, message.body
  self:publish({ try }, wake)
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
