-- Lets a suspect message run with nothing beside it in its process, and lets the other messages go on in between.

local Condition = require "moonpost.async.condition"
local task = require "moonpost.async.task"

local QUIET_SECONDS = 0.1

---@class moonpost.Turns
---@field open boolean Other messages may be admitted.
---@field package loop moonpost.Loop
---@field package on_open fun()
---@field package admitted integer In all consumers.
---@field package entered integer How many were ever admitted.
---@field package taken? boolean A suspect runs, or is next to.
---@field package closed_at number
---@field package others_until number
---@field package emptied moonpost.Condition
local Turns = {}
Turns.__index = Turns

---@param loop moonpost.Loop
---@param on_open fun()
---@return moonpost.Turns
function Turns.new(loop, on_open)
  local turns = { loop = loop, on_open = on_open, open = true, admitted = 0, entered = 0, emptied = Condition.new() }
  turns.closed_at, turns.others_until = 0, 0
  return setmetatable(turns, Turns)
end

---@param count integer
function Turns:enter(count)
  self.admitted, self.entered = self.admitted + count, self.entered + count
end

---@param count integer
---@param alone? boolean It is the suspect.
function Turns:leave(count, alone)
  self.admitted = self.admitted - count
  if alone then
    local now = self.loop.now()
    self.open, self.taken, self.others_until = true, false, now + (now - self.closed_at)
    self.on_open()
  elseif self.admitted == 0 then
    self.emptied:notify()
  end
end

---The others first get as long as the last suspect has kept them waiting, unless they run out of work.
---@param admit fun() Called when nothing else runs.
---@return boolean next False if another suspect is.
function Turns:run_alone(admit)
  if self.taken then
    return false
  end
  self.taken = true
  self.loop:spawn(function()
    local now, entered = self.loop.now, self.entered
    while now() < self.others_until and (self.admitted > 0 or self.entered > entered) do
      entered = self.entered
      task.sleep(QUIET_SECONDS)
    end
    self.open, self.closed_at = false, now()
    while self.admitted > 0 do
      self.emptied:wait()
    end
    admit()
  end)
  return true
end

return Turns
