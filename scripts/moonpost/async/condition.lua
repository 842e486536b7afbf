-- A place where tasks wait, first come first served, until something changes.

local task = require "moonpost.async.task"

---@class moonpost.Condition
---@field private head integer
---@field private tail integer
---@field private waiters table<integer, moonpost.Waiter>
local Condition = {}
Condition.__index = Condition

---@return moonpost.Condition
function Condition.new()
  return setmetatable({ head = 1, tail = 0, waiters = {} }, Condition)
end

---@param seconds? number
---@param polling? boolean See `Loop:poll`.
---@return any value What `notify` was given, true by default; nil when the time ran out.
function Condition:wait(seconds, polling)
  local waiters = self.waiters
  while self.head <= self.tail and not waiters[self.head].task do
    waiters[self.head], self.head = nil, self.head + 1
  end
  local waiter = { task = false }
  self.tail = self.tail + 1
  waiters[self.tail] = waiter
  return (task.wait(waiter, seconds, polling))
end

---Waits until a condition holds, which is tested now and after each notice.
---@param condition fun(): any
---@param seconds number
---@return boolean holds
function Condition:await(condition, seconds)
  local now = task.waitable().loop.now
  local deadline = now() + seconds
  while not condition() do
    if not self:wait(math.max(0, deadline - now())) then
      return not not condition()
    end
  end
  return true
end

---Wakes the task that has waited longest.
---@param value? any
---@return boolean woken
function Condition:notify(value)
  local waiters = self.waiters
  while self.head <= self.tail do
    local waiter = waiters[self.head]
    waiters[self.head], self.head = nil, self.head + 1
    if task.wake(waiter, value == nil or value) then
      return true
    end
  end
  self.head, self.tail = 1, 0
  return false
end

---@param value? any
function Condition:notify_all(value)
  repeat
    local woken = self:notify(value)
  until not woken
end

return Condition
