-- A seeded generator (SplitMix64) with a state of its own, so that a seed means the same run everywhere.

-- Not literals, since StyLua cannot verify a file with one of 64 bits.
local STEP, FIRST_MIX, SECOND_MIX =
  tonumber("9E3779B97F4A7C15", 16), tonumber("BF58476D1CE4E5B9", 16), tonumber("94D049BB133111EB", 16)

---@class moonpost.testing.Random
---@field private state integer
local Random = {}
Random.__index = Random

---@param seed integer
---@return moonpost.testing.Random
function Random.new(seed)
  return setmetatable({ state = seed }, Random)
end

---@return integer bits
function Random:next()
  local bits = self.state + STEP
  self.state = bits
  bits = (bits ~ (bits >> 30)) * FIRST_MIX
  bits = (bits ~ (bits >> 27)) * SECOND_MIX
  return bits ~ (bits >> 31)
end

---A generator whose use leaves this one's sequence alone.
---@return moonpost.testing.Random
function Random:fork()
  return Random.new(self:next())
end

---@return number fraction From 0 up to, but not including, 1.
function Random:fraction()
  return (self:next() >> 11) * 2 ^ -53
end

---@param low integer
---@param high integer
---@return integer
function Random:between(low, high)
  return low + (self:next() >> 1) % (high - low + 1)
end

---@param probability number
---@return boolean
function Random:chance(probability)
  return self:fraction() < probability
end

---@generic T
---@param list T[]
---@return T
function Random:pick(list)
  return list[self:between(1, #list)]
end

---@param count integer
---@return string
function Random:bytes(count)
  local words = {}
  for index = 1, (count + 7) // 8 do
    words[index] = string.pack("<i8", self:next())
  end
  return table.concat(words):sub(1, count)
end

return Random
