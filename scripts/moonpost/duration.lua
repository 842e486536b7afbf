-- Reads and writes durations such as "30s".

local text = require "moonpost.text"

local MILLISECONDS = { ms = 1, s = 1000, m = 60000, h = 3600000, d = 86400000 }
local LONGEST = 3650 * MILLISECONDS.d

local duration = {}

---@param value any
---@return string
local function advice(value)
  local amount, unit = tostring(value):sub(1, 40):lower():match "^%s*(%d+%.?%d*)%s*(%a*)"
  unit = unit and (unit:find "^mil" or unit:find "^ms") and "ms" or unit and unit:sub(1, 1)
  return (amount or "30") .. (MILLISECONDS[unit] and unit or "s")
end

---@param value any
---@return number? seconds Whole milliseconds.
---@return string? reason
function duration.parse(value)
  local amount, unit
  if type(value) == "string" and #value <= 40 then
    amount, unit = value:match "^(%d+%.?%d*)(%l+)$"
  end
  if not MILLISECONDS[unit] then
    return nil, ('%s is not a duration (try "%s")'):format(text.quote(value), advice(value))
  end
  local milliseconds = (tonumber(amount) + 0.0) * MILLISECONDS[unit]
  if milliseconds > LONGEST then
    return nil, ("%s is longer than the limit of 3650d"):format(text.quote(value))
  end
  return math.floor(milliseconds + 0.5) / 1000
end

---@param seconds number
---@return integer
function duration.milliseconds(seconds)
  return math.floor(seconds * 1000 + 0.5)
end

---The one exact spelling of a duration, in the largest unit that divides it. Wait queues are named with it.
---@param seconds number
---@return string
function duration.format(seconds)
  local milliseconds = duration.milliseconds(seconds)
  for _, unit in ipairs { "d", "h", "m", "s" } do
    if milliseconds > 0 and milliseconds % MILLISECONDS[unit] == 0 then
      return milliseconds // MILLISECONDS[unit] .. unit
    end
  end
  return milliseconds .. "ms"
end

return duration
