-- What one consumer has done in this process, through all generations.

---@class moonpost.Tally
---@field outcomes { done: integer, duplicate: integer, retried: integer, failed: integer, excused: integer }
---@field buckets integer[] Handler runs by their time: one count for each bound, and one for longer runs.
---@field seconds number
local Tally = {}
Tally.__index = Tally

local BOUNDS = { 0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30 }
Tally.BOUNDS = BOUNDS

---@return moonpost.Tally
function Tally.new()
  local buckets = {}
  for index = 1, #BOUNDS + 1 do
    buckets[index] = 0
  end
  local outcomes = { done = 0, duplicate = 0, retried = 0, failed = 0, excused = 0 }
  return setmetatable({ outcomes = outcomes, buckets = buckets, seconds = 0 }, Tally)
end

---@param seconds number
function Tally:time(seconds)
  local buckets, index = self.buckets, 1
  while seconds > (BOUNDS[index] or math.huge) do
    index = index + 1
  end
  buckets[index], self.seconds = buckets[index] + 1, self.seconds + seconds
end

return Tally
