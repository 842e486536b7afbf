-- A consumer's rate limit and circuit breaker, which all workers share through Redis. Deliveries wait in the intake's
-- line for as long as either holds them back.

local Batch = require "moonpost.async.batch"
local Condition = require "moonpost.async.condition"
local task = require "moonpost.async.task"

local WATCH_SECONDS = 5

---@class moonpost.Gate
---@field waiting? "rate"|"breaker"
---@field package consumer moonpost.ConsumerRole
---@field package outcomes moonpost.Batch
---@field package watch? moonpost.Timer
---@field package asking? boolean
---@field package changed moonpost.Condition
local Gate = {}
Gate.__index = Gate

---@param consumer moonpost.ConsumerRole
---@return moonpost.Gate
function Gate.new(consumer)
  local self = setmetatable({ consumer = consumer, changed = Condition.new() }, Gate)
  self.outcomes = Batch.new(consumer.needs.loop, function(entries)
    local letters, spec = {}, consumer.spec
    for index, entry in ipairs(entries) do
      letters[index] = entry.letter
    end
    if spec.breaker and consumer.needs.control:feed_breaker(spec.name, spec.breaker, table.concat(letters)) then
      self:show "breaker"
    elseif self.waiting == "breaker" then
      self:show(nil)
      self.changed:notify()
    end
    for _, entry in ipairs(entries) do
      task.wake(entry)
    end
  end)
  return self
end

---@package
---@param waiting? "rate"|"breaker"
function Gate:show(waiting)
  local before, needs = self.waiting, self.consumer.needs
  self.waiting = waiting
  if (before == "breaker") ~= (waiting == "breaker") then
    local message = waiting == "breaker" and "the breaker is open, so messages wait" or "the breaker is closed again"
    needs.log:write(waiting == "breaker" and "warn" or "info", message, { consumer = self.consumer.spec.name })
    needs.announce()
  end
  self.watch = self.watch or waiting == "breaker" and needs.loop:poll(WATCH_SECONDS, self.look_again, self) or nil
end

---Another worker may close the breaker, and one that has no message to admit would never hear of it.
---@package
function Gate:look_again()
  self.watch = nil
  if self.waiting == "breaker" and not self.consumer.intake.stopped then
    self.outcomes:add { letter = "" }
  end
end

---@package
function Gate:let_through()
  local consumer = self.consumer
  while consumer:admissible() > 0 and (consumer.spec.rate or consumer.spec.breaker) do
    local granted, reason, wait = consumer.needs.control:admit(consumer.spec, consumer:admissible())
    if granted > 0 then
      self:show(reason == "probe" and "breaker" or nil)
      local deliveries = consumer.intake:take(math.min(granted, consumer:admissible()))
      if reason == "probe" then
        local probe = deliveries[1] or {}
        probe.probe = true
        if not deliveries[1] then
          self:withdraw(probe)
        end
      end
      consumer:claim(deliveries)
    else
      self:show(reason == "breaker" and "breaker" or "rate")
      self.changed:wait(wait)
    end
  end
  self.asking = false
  if self.waiting == "rate" then
    self:show(nil)
  end
  consumer:admit()
end

---Has the line admitted as fast as the limits allow. Does not wait.
function Gate:ask()
  if not self.asking and self.consumer:admissible() > 0 then
    self.asking = true
    self.consumer.needs.loop:spawn(self.let_through, self)
  end
end

---After a reload, which may have changed or removed the limits.
function Gate:review()
  if not self.consumer.spec.breaker then
    self:show(nil)
  end
  self.changed:notify()
end

---Tells the breaker how an attempt ended, and waits until it knows.
---@param delivery moonpost.Delivery
---@param letter "s"|"f"|"n" Success, failure, or neither.
function Gate:feed(delivery, letter)
  local entry = { letter = delivery.probe and letter:upper() or letter }
  delivery.probe = nil
  self.outcomes:call(entry)
end

---Lets another message be the breaker's probe, if this one was and has not run. Does not wait.
---@param delivery { probe: boolean? }
function Gate:withdraw(delivery)
  if delivery.probe then
    delivery.probe = nil
    self.outcomes:add { letter = "N" }
  end
end

return Gate
