-- The in-memory Redis's commands for strings.

local counters = require "moonpost.testing.redis.counters"
local define = require("moonpost.testing.redis.registry").define
local reply = require "moonpost.testing.redis.reply"

local fail, integer, OK = reply.fail, reply.integer, reply.OK

local UNITS = { EX = 1000, PX = 1, EXAT = 1000, PXAT = 1 }
---Options of one group exclude each other.
local SET_OPTIONS = { NX = "only", XX = "only", GET = "get", KEEPTTL = "expiry" }
local GETEX_OPTIONS = { PERSIST = "expiry" }

---@param db moonpost.testing.Keyspace
---@param key string
---@return string|false
local function get(db, key)
  local value = db:find(key, "string")
  return value and value.text or false
end

---@param db moonpost.testing.Keyspace
---@param key string
---@param text string
---@param expires? integer
local function set(db, key, text, expires)
  db.values[key] = { kind = "string", text = text, expires = expires } --[[@as any]]
end

---Like `set`, and keeps the expiry.
---@param db moonpost.testing.Keyspace
---@param key string
---@param text string
---@return string text
local function change(db, key, text)
  set(db, key, text, (db:find(key) or {}).expires)
  return text
end

---@param db moonpost.testing.Keyspace
---@param command string
---@param option string
---@param word string
---@return integer at
local function deadline(db, command, option, word)
  local amount, base = integer(word), option:find "AT" and 0 or db.redis:milliseconds()
  if amount <= 0 or amount > (math.maxinteger - base) // UNITS[option] then
    fail("ERR invalid expire time in '%s' command", command:lower())
  end
  return base + amount * UNITS[option]
end

---@param words string[]
---@param index integer
---@param groups table<string, string>
---@return table<string, string> options The one chosen from each group, and the `amount` of an expiry.
local function read_options(words, index, groups)
  local options = {}
  while words[index] do
    local option = words[index]:upper()
    local group = groups[option] or (UNITS[option] and words[index + 1] and "expiry")
    if not group or (options[group] or option) ~= option then
      fail(reply.SYNTAX)
    end
    options[group], index = option, index + 1
    if UNITS[option] then
      options.amount, index = words[index], index + 1
    end
  end
  return options
end

define("SET", -3, "grows", function(db, words)
  local key, options = words[2], read_options(words, 4, SET_OPTIONS)
  local expires = options.amount and deadline(db, "set", options.expiry, options.amount)
  local previous, old = options.get and get(db, key) or false, db:find(key)
  if options.only == (old and "NX" or "XX") then
    return previous
  end
  set(db, key, words[3], options.expiry == "KEEPTTL" and old and old.expires or expires)
  return not options.get and OK or previous
end)

define("GETEX", -2, "writes", function(db, words)
  local key, options = words[2], read_options(words, 3, GETEX_OPTIONS)
  local text = get(db, key)
  if text and options.expiry then
    set(db, key, text, options.amount and deadline(db, "getex", options.expiry, options.amount))
  end
  return text
end)

for name, option in pairs { SETEX = "EX", PSETEX = "PX" } do
  define(name, 4, "grows", function(db, words)
    set(db, words[2], words[4], deadline(db, name, option, words[3]))
    return OK
  end)
end

define("GET", 2, "reads", function(db, words)
  return get(db, words[2])
end)

define("GETSET", 3, "grows", function(db, words)
  local previous = get(db, words[2])
  set(db, words[2], words[3])
  return previous
end)

define("GETDEL", 2, "writes", function(db, words)
  local previous = get(db, words[2])
  db.values[words[2]] = nil
  return previous
end)

define("MGET", -2, "reads", function(db, words)
  local texts = {}
  for index = 2, #words do
    texts[index - 1] = (db:find(words[index]) or {}).text or false
  end
  return texts
end)

for name, arity in pairs { MSET = -3, MSETNX = -3, SETNX = 3 } do
  define(name, arity, "grows", function(db, words)
    if #words % 2 == 0 then
      reply.fail_arity(name)
    end
    for index = 2, name == "MSET" and 0 or #words, 2 do
      if db:find(words[index]) then
        return 0
      end
    end
    for index = 2, #words, 2 do
      set(db, words[index], words[index + 1])
    end
    return name == "MSET" and OK or 1
  end)
end

for name, sign in pairs { INCR = 1, DECR = -1 } do
  ---@type moonpost.testing.Run
  local function count(db, words)
    local step = integer(words[3] or "1")
    if step == math.mininteger and sign < 0 then
      fail "ERR decrement would overflow"
    end
    local sum = counters.add(integer(get(db, words[2]) or "0"), sign * step)
    change(db, words[2], tostring(sum))
    return sum
  end
  define(name, 2, "grows", count)
  define(name .. "BY", 3, "grows", count)
end

define("INCRBYFLOAT", 3, "grows", function(db, words)
  return change(db, words[2], counters.add_floats(db.redis, get(db, words[2]) or "0", words[3]))
end)

define("APPEND", 3, "grows", function(db, words)
  return #change(db, words[2], (get(db, words[2]) or "") .. words[3])
end)

define("STRLEN", 2, "reads", function(db, words)
  return #(get(db, words[2]) or "")
end)

define("GETRANGE", 4, "reads", function(db, words)
  local start, stop, text = integer(words[3]), integer(words[4]), get(db, words[2]) or ""
  if stop < 0 and start < 0 and start > stop then
    return ""
  end
  return text:sub(reply.range(start, math.max(stop, -#text), #text))
end)
