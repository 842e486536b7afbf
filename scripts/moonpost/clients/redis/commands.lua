-- Checks a Redis command that a user gives.

local errors = require "moonpost.errors"
local text = require "moonpost.text"

local ATOMIC = "use msg:write, or EVAL, for commands that must run together"
local LISTENING = "Moonpost's connections cannot listen; use a consumer"
local OWN = "the connection is shared, and MOONPOST_REDIS_URL sets it up"

-- These would change the state of a connection that other tasks use too.
local REFUSED = {
  MULTI = ATOMIC,
  EXEC = ATOMIC,
  DISCARD = ATOMIC,
  WATCH = ATOMIC,
  UNWATCH = ATOMIC,
  SUBSCRIBE = LISTENING,
  PSUBSCRIBE = LISTENING,
  SSUBSCRIBE = LISTENING,
  UNSUBSCRIBE = LISTENING,
  PUNSUBSCRIBE = LISTENING,
  SUNSUBSCRIBE = LISTENING,
  MONITOR = LISTENING,
  SYNC = LISTENING,
  PSYNC = LISTENING,
  SELECT = OWN,
  AUTH = OWN,
  HELLO = OWN,
  RESET = OWN,
  QUIT = OWN,
}
local BLOCKING = { BLPOP = true, BRPOP = true, BLMOVE = true, BLMPOP = true, BRPOPLPUSH = true, BZPOPMIN = true }
BLOCKING.BZPOPMAX, BLOCKING.BZMPOP, BLOCKING.WAIT, BLOCKING.XREAD, BLOCKING.XREADGROUP = true, true, true, true, true

local commands = {}

---@param number number
---@return string
local function spell(number)
  local short = math.tointeger(number) and ("%d"):format(number) or ("%.15g"):format(number)
  return tonumber(short) == number and short or ("%.17g"):format(number)
end

---@param ... any
---@return string[] words The first in capitals.
function commands.words(...)
  local words = { ... }
  for index = 1, math.max(1, select("#", ...)) do
    local word = words[index]
    if type(word) == "number" and index > 1 then
      words[index] = spell(word)
    elseif type(word) ~= "string" then
      errors.raise("invalid", "word %d of the Redis command is %s; use strings and numbers", index, text.quote(word))
    end
  end
  words[1] = words[1]:upper()
  local advice = REFUSED[words[1]] or (words[1] == "CLIENT" and (words[2] or ""):upper() == "REPLY" and OWN)
  if advice then
    errors.raise("invalid", "%s is not allowed: %s", words[1], advice)
  end
  return words
end

---@param words string[]
---@return boolean
function commands.blocks(words)
  return BLOCKING[words[1]] == true
end

---The word that most likely is the command's first key. A cluster redirects a wrong guess.
---@param words string[]
---@return string?
function commands.key(words)
  return (words[1]:find "^EVAL" or words[1]:find "^FCALL") and words[4] or words[2]
end

---@param words string[]
---@return string[]? keys Those that it names, if the command runs a script or a function.
function commands.script_keys(words)
  if words[1]:find "^EVAL" or words[1]:find "^FCALL" then
    local count = math.tointeger(tonumber(words[3] or "")) or 0
    return table.move(words, 4, 3 + math.max(0, math.min(count, #words - 3)), 1, {})
  end
end

return commands
