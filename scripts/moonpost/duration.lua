-- Reads and writes durations such as "30s".

local text = require "moonpost.text"

local MILLISECONDS = { ms = 1, s = 1000, m = 60000, h = 3600000, d = 86400000 }
local LONGEST = 3650 * MILLISECONDS.d

local duration = {}

-- How the names of units begin, as people write them. The first that fits counts.
local SPELLINGS = {
  { "^ms", 0.001 },
  { "^mil", 0.001 },
  { "^mo", 30 * 86400 },
  { "^m$", 60 },
  { "^min", 60 },
  { "^s?$", 1 },
  { "^sec", 1 },
  { "^h", 3600 },
  { "^d", 86400 },
  { "^w", 7 * 86400 },
  { "^y", 365 * 86400 },
}

---@param value any
---@return string duration The one that was probably meant, as by "1h30m" or "2 weeks".
local function advice(value)
  local written, total = type(value) ~= "table" and tostring(value):sub(1, 40):lower() or "", nil
  for amount, unit in written:gmatch "(%d*%.?%d+)%s*(%a*)" do
    local seconds
    for _, spelling in ipairs(SPELLINGS) do
      seconds = seconds or unit:find(spelling[1]) and spelling[2]
    end
    total = (total or 0) + (tonumber(amount) + 0.0) * (seconds or math.huge)
  end
  -- A comma between digits may mark thousands or a fraction.
  return total and total * 1000 <= LONGEST and not written:find "%d,%d" and duration.format(total) or "30s"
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
