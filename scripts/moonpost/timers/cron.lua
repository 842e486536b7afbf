-- Reads cron expressions, and finds their ticks in a time zone.
--
-- A "wall" time is what the zone's clocks show, counted in seconds as if they showed UTC.

local native = require "moonpost.native"
local text = require "moonpost.text"

local DAY = 86400
local LONGEST = 1000
-- Every pairing of date and weekday comes round within 28 years, or 40 across a century that has no leap day.
local HORIZON = 41 * 366 * DAY

local MACROS = {
  ["@yearly"] = "0 0 1 1 *",
  ["@annually"] = "0 0 1 1 *",
  ["@monthly"] = "0 0 1 * *",
  ["@weekly"] = "0 0 * * 0",
  ["@daily"] = "0 0 * * *",
  ["@midnight"] = "0 0 * * *",
  ["@hourly"] = "0 * * * *",
}

---@class moonpost.CronDate
---@field day integer
---@field weekday integer Sunday is 0.
---@field last integer The month's last day.

---@alias moonpost.CronRule fun(date: moonpost.CronDate): boolean

---@class moonpost.CronField
---@field name string
---@field low integer
---@field high integer
---@field names? table<string, integer>
---@field rule? fun(item: string, field: moonpost.CronField): moonpost.CronRule? Reads an item with L, W or #.

---The numbers that a field allows, and the rules that allow further days.
---@class moonpost.CronSet
---@field [integer] true
---@field rules moonpost.CronRule[]

---@param words string
---@param first integer
---@return table<string, integer>
local function numbered(words, first)
  local names = {}
  for name in words:gmatch "%u+" do
    names[name], first = first, first + 1
  end
  return names
end

---@param word string?
---@param field moonpost.CronField
---@return integer?
local function number(word, field)
  local value = word and (word:find "^%d%d?$" and tonumber(word) or field.names and field.names[word])
  return value and value >= field.low and value <= field.high and value or nil
end

---The Monday to Friday that is nearest to a day, within its month.
---@param day integer
---@param date moonpost.CronDate
---@return integer
local function nearest_workday(day, date)
  local weekday = (date.weekday + day - date.day) % 7
  if weekday == 6 then
    return day == 1 and 3 or day - 1
  elseif weekday == 0 then
    return day == date.last and day - 2 or day + 1
  end
  return day
end

---@param item string
---@param field moonpost.CronField
---@return moonpost.CronRule?
local function day_rule(item, field)
  local back, near = item == "L" and 0 or number(item:match "^L%-(%d+)$", field), number(item:match "^(%d+)W$", field)
  if not (back or near or item == "LW") then
    return nil
  end
  return function(date)
    if back then
      return date.day == date.last - back
    end
    local day = near or date.last
    return day <= date.last and date.day == nearest_workday(day, date)
  end
end

---@param item string
---@param field moonpost.CronField
---@return moonpost.CronRule?
local function weekday_rule(item, field)
  local word, nth = item:match "^(%w+)#([1-5])$"
  local weekday = number(word or item:match "^(%w+)L$", field)
  return weekday
    and function(date)
      local in_week = nth and (date.day + 6) // 7 == tonumber(nth) or not nth and date.day + 7 > date.last
      return in_week and date.weekday == weekday % 7
    end
end

---@type moonpost.CronField[]
local FIELDS = {
  { name = "second", low = 0, high = 59 },
  { name = "minute", low = 0, high = 59 },
  { name = "hour", low = 0, high = 23 },
  { name = "day of month", low = 1, high = 31, rule = day_rule },
  { name = "month", low = 1, high = 12, names = numbered("JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC", 1) },
  { name = "day of week", low = 0, high = 7, names = numbered("SUN MON TUE WED THU FRI SAT", 0), rule = weekday_rule },
}
local WEEKDAY = FIELDS[6]

---@param set moonpost.CronSet
---@param item string In capitals.
---@param field moonpost.CronField
---@param spring boolean
---@return string? fault
local function add_item(set, item, field, spring)
  local rule = field.rule and field.rule(item, field)
  if rule then
    table.insert(set.rules, rule)
    return nil
  end
  local range, step = item:match "^(.-)/(%d%d?)$"
  range = range or item
  local from, to = range:match "^(%w+)%-(%w+)$"
  local low, high = number(from or range, field), number(to or range, field)
  if range == "*" or (item == "?" and field.rule) then
    -- Spring's week begins on Monday, which shows in a step.
    low, high = spring and field == WEEKDAY and 1 or field.low, field.high
  elseif not (low and high) then
    local names = field.names and (field == WEEKDAY and " or SUN to SAT" or " or JAN to DEC") or ""
    return ("is not a value, range or step of %d to %d%s"):format(field.low, field.high, names)
  elseif step and not to then
    -- For Spring the name SUN is 7, the last day, so a step from there reaches no other.
    low, high = spring and range == "SUN" and 7 or low, field.high
  elseif spring and field == WEEKDAY and to and (from == "SUN" or low == 7) then
    -- At the start of a range it is the first day, so that SUN-SUN is the whole week.
    low, high = 0, to == "SUN" and 7 or high
  elseif field == WEEKDAY and low > high then
    low, high = low % 7, high == 0 and 7 or high
  end
  if low > high then
    return ('runs backwards (try "%d-%d,%d-%d")'):format(low, field.high, field.low, high)
  elseif step and (tonumber(step) == 0 or tonumber(step) > field.high + 1) then
    return ("needs a step of 1 to %d (for a longer interval, use `every`)"):format(field.high + 1)
  end
  for value = low, high, tonumber(step or "1") do
    set[field == WEEKDAY and value % 7 or value] = true
  end
  return nil
end

---@class moonpost.Schedule
---@field private sets moonpost.CronSet[] In the order of FIELDS.
---@field private either_day boolean One of the two day fields is enough.
---@field private every_hour boolean
---@field private zone? moonpost.Zone
local Schedule = {}
Schedule.__index = Schedule

---@param set moonpost.CronSet
---@param value integer
---@param date moonpost.CronDate
---@return boolean
local function allows(set, value, date)
  for _, rule in ipairs(set.rules) do
    if rule(date) then
      return true
    end
  end
  return set[value] == true
end

---@param year integer
---@param month integer
---@return integer
local function days_in(year, month)
  if month == 2 then
    return year % 4 == 0 and (year % 100 ~= 0 or year % 400 == 0) and 29 or 28
  end
  return (month == 4 or month == 6 or month == 9 or month == 11) and 30 or 31
end

---The first wall time from `wall` on that the fields allow.
---@package
---@param wall integer
---@return integer?
function Schedule:match(wall)
  local seconds, minutes, hours, days, months, weekdays = table.unpack(self.sets)
  local give_up = wall + HORIZON
  while wall < give_up do
    local now = os.date("!*t", wall) --[[@as table<string, integer>]]
    local date = { day = now.day, weekday = now.wday - 1, last = days_in(now.year, now.month) }
    local by_day, by_weekday = allows(days, date.day, date), allows(weekdays, date.weekday, date)
    if not months[now.month] then
      wall = wall - wall % DAY + (date.last - date.day + 1) * DAY
    elseif not (by_day and by_weekday or self.either_day and (by_day or by_weekday)) then
      wall = wall - wall % DAY + DAY
    elseif not hours[now.hour] then
      wall = wall - wall % 3600 + 3600
    elseif not minutes[now.min] then
      wall = wall - wall % 60 + 60
    elseif not seconds[now.sec] then
      wall = wall + 1
    else
      return wall
    end
  end
  return nil
end

---The first moment after `from`, and up to `to`, at which the clocks change. None changes and back within a day.
---@param zone moonpost.Zone
---@param from integer
---@param to integer
---@return integer?
local function next_change(zone, from, to)
  local offset = zone:offset(from)
  for low = from, to - 1, DAY do
    local before, after = low, math.min(low + DAY, to)
    if zone:offset(after) ~= offset then
      while after - before > 1 do
        local middle = (before + after) // 2
        if zone:offset(middle) == offset then
          before = middle
        else
          after = middle
        end
      end
      return after
    end
  end
  return nil
end

---Whether the clocks have shown this moment's wall time before, and were then set back.
---@param zone moonpost.Zone
---@param moment integer
---@return boolean
local function repeated(zone, moment)
  local earlier = zone:offset(moment - DAY)
  local set_back = earlier - zone:offset(moment)
  return set_back > 0 and zone:offset(moment - set_back) == earlier
end

---The first tick strictly after a moment.
---@param unix_seconds number
---@return integer unix_seconds
function Schedule:next(unix_seconds)
  local zone, at = self.zone, math.floor(unix_seconds)
  local from = at + 1
  while true do
    local offset = zone and zone:offset(at) or 0
    local wall = assert(self:match(from + offset))
    local tick = wall - offset
    if not zone then
      return tick
    end
    local change = next_change(zone, at, tick)
    if change and not self.every_hour and wall < change + zone:offset(change) then
      return change
    elseif change then
      at, from = change, change
    elseif self.every_hour or not repeated(zone, tick) then
      return tick
    else
      at, from = tick, tick + 1
    end
  end
end

---@param expression string
---@return string[]? words One for each of FIELDS.
---@return boolean|string spring Whether the seconds were given; or the fault.
local function split(expression)
  local macro = expression:lower():match "^%s*(@%S*)%s*$"
  if macro and not MACROS[macro] then
    return nil, ("there is no such macro (%s)"):format(text.suggest(macro, MACROS))
  end
  local words = {}
  for word in (MACROS[macro] or expression):gmatch "%S+" do
    words[#words + 1] = word:upper()
  end
  if #words == 5 then
    return { "0", table.unpack(words) }, false
  elseif #words == 6 then
    return words, true
  end
  return nil, ('it needs five fields, or six with the seconds first, and has %d (try "0 * * * *")'):format(#words)
end

local cron = {}

---@param expression any
---@param zone? any An IANA name; UTC by default.
---@return moonpost.Schedule?
---@return string? reason
function cron.parse(expression, zone)
  local refusal = text.quote(expression) .. " is not a cron expression: "
  if type(expression) ~= "string" or #expression > LONGEST then
    return nil, refusal .. ('it must be a string of at most %d bytes (try "0 * * * *")'):format(LONGEST)
  end
  local words, spring = split(expression)
  if not words then
    return nil, refusal .. spring
  end
  local sets = {}
  for index, field in ipairs(FIELDS) do
    sets[index] = { rules = {} }
    for item in (words[index] .. ","):gmatch "([^,]*)," do
      local fault = add_item(sets[index], item, field, spring == true)
      if fault then
        return nil, ("%sthe %s %s %s"):format(refusal, field.name, text.quote(item), fault)
      end
    end
  end
  local every_hour = true
  for hour = 0, 23 do
    every_hour = every_hour and sets[3][hour] == true
  end
  local either_day = not spring and not words[4]:find "^[*?]" and not words[6]:find "^[*?]"
  local fields = { sets = sets, either_day = either_day, every_hour = every_hour }
  if zone ~= nil and zone ~= "UTC" then
    -- The library would also take a path, an offset or a POSIX rule such as "UTC+8", whose sign surprises.
    local named = type(zone) == "string" and (zone:find "^%u[%a_-]*$" or zone:find "^%u%a*/[%w_/+-]+$")
    fields.zone = named and native.zone(zone) or nil
    if not fields.zone then
      return nil, ('%s is not a known time zone (try an IANA name such as "Asia/Shanghai")'):format(text.quote(zone))
    end
  end
  local schedule = setmetatable(fields, Schedule)
  if not schedule:match(0) then
    return nil, ("%s never fires: no date has that day and month"):format(text.quote(expression))
  end
  return schedule
end

return cron
