-- Repeats a look at something in Redis that falls due: on time where the time is known, and each second in case
-- another process has added to it.

local Condition = require "moonpost.async.condition"

local POLL_SECONDS = 1

---@class moonpost.Poller
---@field looking boolean
---@field package loop moonpost.Loop
---@field package wanted moonpost.Condition
---@field package alarm? moonpost.Timer
---@field package rung? boolean
---@field package stopped? boolean
local Poller = {}
Poller.__index = Poller

---@param loop moonpost.Loop
---@param look fun(): number? Returns the seconds until the next thing is due, if it knows.
---@return moonpost.Poller
function Poller.start(loop, look)
  local self = setmetatable({ loop = loop, wanted = Condition.new(), looking = false }, Poller)
  loop:spawn(function()
    while not self.stopped do
      self:disarm()
      self.rung, self.looking = false, true
      local next_due = look()
      self.looking = false
      if next_due then
        self:expect(next_due)
      end
      if not (self.rung or self.stopped) then
        self.wanted:wait(POLL_SECONDS, true)
      end
    end
    self:disarm()
  end)
  return self
end

---@package
function Poller:disarm()
  if self.alarm then
    self.alarm:cancel()
    self.alarm = nil
  end
end

---@package
function Poller:ring()
  self.rung, self.alarm = true, nil
  self.wanted:notify()
end

---Makes sure of a look after this long.
---@param seconds number
function Poller:expect(seconds)
  if not (self.stopped or (self.alarm and self.alarm.at <= self.loop.now() + seconds)) then
    self:disarm()
    -- Redis counts whole milliseconds, so a look within the same one would find nothing yet.
    self.alarm = self.loop:after(seconds > 0 and seconds + 0.001 or 0, self.ring, self)
  end
end

function Poller:stop()
  self.stopped = true
  self.wanted:notify()
end

return Poller
