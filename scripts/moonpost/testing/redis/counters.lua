-- The arithmetic of INCRBY, INCRBYFLOAT and their twins for hashes.

local reply = require "moonpost.testing.redis.reply"

local MAX_DIGITS = 15

local counters = {}

---@param current integer
---@param step integer
---@return integer
function counters.add(current, step)
  if (step > 0 and current > math.maxinteger - step) or (step < 0 and current < math.mininteger - step) then
    reply.fail "ERR increment or decrement would overflow"
  end
  return current + step
end

---@param word string
---@return integer
local function decimals(word)
  return #(word:match "%.(%d*)" or "") - (math.tointeger(tonumber(word:match "[eE]([+-]?%d+)$" or "0")) or 0)
end

---Gives the exact decimal sum. Redis adds long doubles, and may print noise from the 17th digit on.
---@param redis moonpost.testing.Redis
---@param current string A valid float.
---@param step string A valid float.
---@return string
function counters.add_floats(redis, current, step)
  local sum = reply.float(current) + reply.float(step)
  if sum ~= sum or math.abs(sum) == math.huge then
    reply.fail "ERR increment would produce NaN or Infinity"
  end
  local places = math.max(0, decimals(current), decimals(step))
  if places > MAX_DIGITS or math.abs(sum) >= 10 ^ (MAX_DIGITS - places) then
    redis:lack(("INCRBYFLOAT and HINCRBYFLOAT past %d digits"):format(MAX_DIGITS))
  end
  local spelled = ("%." .. places .. "f"):format(sum):gsub("(%.%d-)0+$", "%1"):gsub("%.$", "")
  return spelled == "-0" and "0" or spelled
end

return counters
