-- Shares the one CPU among the consumers. Users' code cannot be interrupted between its waits, so a share whose code
-- has held the loop for long then rests for as long, while the others have a use for the time.

local Condition = require "moonpost.async.condition"

---@class moonpost.Shares
---@field running integer How many of the users' handlers and hooks are running, on any generation.
---@field slices integer How often users' code has had the CPU.
---@field package loop moonpost.Loop
---@field package all table<moonpost.Share, true>
local Shares = {}
Shares.__index = Shares

---A slice of CPU time shorter than this is nobody's concern.
Shares.LONG_SECONDS = 0.05

---@class moonpost.Share
---@field shares moonpost.Shares
---@field busy boolean It has work in hand. Its owner keeps this true.
---@field resting boolean None of its code is to run.
---@field rested moonpost.Condition
---@field stolen number The seconds for which the others have held the loop, in long slices.
---@field package on_rested? fun()
local Share = {}
Share.__index = Share

---@param loop moonpost.Loop
---@return moonpost.Shares
function Shares.new(loop)
  return setmetatable({ loop = loop, running = 0, slices = 0, all = setmetatable({}, { __mode = "k" }) }, Shares)
end

---@param on_rested? fun()
---@return moonpost.Share
function Shares:new_share(on_rested)
  local share = { shares = self, busy = false, resting = false, rested = Condition.new(), stolen = 0 }
  share.on_rested, self.all[share] = on_rested, true
  return setmetatable(share, Share)
end

---@package
---@return boolean
function Share:contended()
  for other in pairs(self.shares.all) do
    if other ~= self and other.busy then
      return true
    end
  end
  return false
end

---Notes a long slice, and starts the rest. It ends early once the others have not used a quarter of it.
---@param seconds number
function Share:held_for(seconds)
  local shares, loop = self.shares, self.shares.loop
  for other in pairs(shares.all) do
    other.stolen = other.stolen + (other ~= self and seconds or 0)
  end
  local quarters, slices = 0, nil
  local function review()
    if quarters < 4 and shares.slices ~= slices and self:contended() then
      quarters, slices = quarters + 1, shares.slices
      loop:after(seconds / 4, review)
      return
    end
    self.resting = false
    self.rested:notify_all()
    if self.on_rested then
      self.on_rested()
    end
  end
  -- The first review comes after the next look at the sockets, which may hold the others' work.
  loop:after(0, review)
  self.resting = true
end

return Shares
