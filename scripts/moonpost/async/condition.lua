-- A place where tasks wait, first come first served, until something changes.

local Queue = require "moonpost.async.queue"
local task = require "moonpost.async.task"

---@class moonpost.Condition
---@field private waiters moonpost.Queue
local Condition = {}
Condition.__index = Condition

---@return moonpost.Condition
function Condition.new()
  return setmetatable({ waiters = Queue.new() }, Condition)
end

---@param seconds? number
---@param polling? boolean See `Loop:poll`.
---@return any value What `notify` was given, true by default; nil when the time ran out.
function Condition:wait(seconds, polling)
  local waiters = self.waiters
  while waiters.size > 0 and not waiters:peek().task do
    waiters:pop()
  end
  local waiter = { task = false }
  waiters:push(waiter)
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
  while waiters.size > 0 do
    local woken = task.wake(waiters:peek(), value == nil or value)
    waiters:pop()
    if woken then
      return true
    end
  end
  return false
end

---@param value? any
function Condition:notify_all(value)
  repeat
    local woken = self:notify(value)
  until not woken
end

return Condition
