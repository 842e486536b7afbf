-- The in-memory Redis's replies, and its strict reading of arguments.
--
-- A reply is a string, an integer, false for nil, a list of replies, `{ ok = status }` or `{ err = text }`.

local reply = {}

reply.OK = { ok = "OK" }
reply.SYNTAX = "ERR syntax error"
reply.NOT_INTEGER = "ERR value is not an integer or out of range"

---Ends the running command with an error reply.
---@param format string
---@param ... any
---@return any never So that it can end an `or`.
function reply.fail(format, ...)
  error({ err = format:format(...) }, 0)
end

---@param name string
function reply.fail_arity(name)
  reply.fail("ERR wrong number of arguments for '%s' command", name:lower())
end

---@param word? string
---@param complaint? string
---@return integer
function reply.integer(word, complaint)
  local value = tonumber(word or reply.fail(reply.SYNTAX))
  if math.type(value) ~= "integer" or tostring(value) ~= word then
    -- Lua reads the lowest integer as a float.
    return word == "-9223372036854775808" and math.mininteger or reply.fail(complaint or reply.NOT_INTEGER)
  end
  return value --[[@as integer]]
end

---@param word string
---@return integer
function reply.count(word)
  local complaint = "ERR value is out of range, must be positive"
  local value = reply.integer(word, complaint)
  return value >= 0 and value or reply.fail(complaint)
end

local INFINITIES = { inf = math.huge, infinity = math.huge }

---@param word string
---@param complaint? string
---@return number
function reply.float(word, complaint)
  local value = not word:find "%s" and tonumber(word)
  if value and math.abs(value) ~= math.huge then
    return value + 0.0
  end
  local sign, name = word:lower():match "^([+-]?)(%a+)$"
  value = INFINITIES[name] or reply.fail(complaint or "ERR value is not a valid float")
  return sign == "-" and -value or value
end

---A double as Redis 7.0 spells it.
---@param value number
---@return string
function reply.double(value)
  local whole = value ~= 0 and value < 1e17 and value > -1e17 and math.tointeger(value)
  return whole and tostring(whole) or ("%.17g"):format(value)
end

---Turns Redis's inclusive, zero-based and possibly negative indexes into Lua's.
---@param start integer
---@param stop integer
---@param length integer
---@return integer first
---@return integer last Lower than `first` if the range is empty.
function reply.range(start, stop, length)
  start, stop = start < 0 and start + length or start, stop < 0 and stop + length or stop
  return math.min(math.max(start, 0), length) + 1, math.min(stop, length - 1) + 1
end

---A reply as the host's socket gives it, where a status is a string.
---@param value any
---@return any
function reply.plain(value)
  if type(value) ~= "table" or value.err then
    return value
  elseif value.ok then
    return value.ok
  end
  local items = {}
  for index = 1, #value do
    items[index] = reply.plain(value[index])
  end
  return items
end

return reply
