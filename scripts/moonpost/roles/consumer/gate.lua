-- A consumer's rate limit and circuit breaker, which all workers share through Redis.

local Batch = require "moonpost.async.batch"
local Condition = require "moonpost.async.condition"
local task = require "moonpost.async.task"

---@class moonpost.Gate
---@field waiting? "rate"|"breaker"
---@field package intake moonpost.Intake
---@field package outcomes moonpost.Batch
---@field package asking? boolean
---@field package changed moonpost.Condition
local Gate = {}
Gate.__index = Gate

---@param intake moonpost.Intake
---@return moonpost.Gate
function Gate.new(intake)
  local self = setmetatable({ intake = intake, changed = Condition.new() }, Gate)
  self.outcomes = Batch.new(intake.worker.loop, function(entries)
    local letters, spec = {}, intake.spec
    for index, entry in ipairs(entries) do
      letters[index] = entry.letter
    end
    local open = spec.breaker and intake.worker.control:feed_breaker(spec.name, spec.breaker, table.concat(letters))
    if open then
      self:hold(open)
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
  local before, intake = self.waiting, self.intake
  self.waiting = waiting
  if (before == "breaker") ~= (waiting == "breaker") then
    local message = waiting == "breaker" and "the breaker is open, so messages wait" or "the breaker is closed again"
    intake.worker.log:write(waiting == "breaker" and "warn" or "info", message, { consumer = intake.spec.name })
    intake.worker.presence:refresh()
  end
end

---While the breaker is open, messages go back to the broker, whose patience with unacked ones is limited.
---@package
---@param seconds number
function Gate:hold(seconds)
  self:show "breaker"
  if seconds > 1 then
    self.intake:suspend(seconds)
  end
end

---@package
function Gate:ask()
  local intake = self.intake
  while intake:startable() > 0 and (intake.spec.rate or intake.spec.breaker) do
    local granted, reason, wait = intake.worker.control:admit(intake.spec, intake:startable())
    if granted > 0 then
      self:show(reason == "probe" and "breaker" or nil)
      intake:start(granted, reason == "probe")
    elseif reason == "breaker" then
      self:hold(wait)
      self.changed:wait(wait)
    else
      self:show "rate"
      self.changed:wait(wait)
    end
  end
  self.asking = false
  if self.waiting == "rate" then
    self:show(nil)
  end
  intake:pump()
end

---Starts the intake's messages as fast as the limits allow.
function Gate:open()
  if not self.asking then
    self.asking = true
    self.intake.worker.loop:spawn(self.ask, self)
  end
end

---After a reload, which may have changed or removed the limits.
function Gate:review()
  if not self.intake.spec.breaker then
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

return Gate
