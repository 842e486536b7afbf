-- The in-memory Redis's commands for keys of any kind, and their expiry.

local define = require("moonpost.testing.redis.registry").define
local reply = require "moonpost.testing.redis.reply"

local fail, integer = reply.fail, reply.integer

for _, name in ipairs { "DEL", "UNLINK", "EXISTS", "TOUCH" } do
  local deletes = name == "DEL" or name == "UNLINK"
  define(name, -2, deletes and "writes" or "reads", function(db, words)
    local count = 0
    for index = 2, #words do
      count = count + (db:find(words[index]) and 1 or 0)
      if deletes then
        db.values[words[index]] = nil
      end
    end
    return count
  end)
end

define("TYPE", 2, "reads", function(db, words)
  local value = db:find(words[2])
  return { ok = value and value.kind or "none" }
end)

define("RENAME", 3, "writes", function(db, words)
  local value = db:find(words[2]) or fail "ERR no such key"
  db.values[words[2]] = nil
  db.values[words[3]] = value
  return reply.OK
end)

define("RENAMENX", 3, "writes", function(db, words)
  local value = db:find(words[2]) or fail "ERR no such key"
  if db:find(words[3]) then
    return 0
  end
  db.values[words[2]], db.values[words[3]] = nil, value
  return 1
end)

define("DBSIZE", 1, "reads", function(db)
  return #db:keys()
end)

for _, name in ipairs { "FLUSHDB", "FLUSHALL" } do
  define(name, -1, "writes", function(db, words)
    if words[3] or (words[2] and not words[2]:upper():find "^A?SYNC$") then
      fail(reply.SYNTAX)
    end
    db.values = {}
    for index = 0, name == "FLUSHALL" and 15 or -1 do
      db.redis:database(index).values = {}
    end
    return reply.OK
  end)
end

---@param words string[]
---@return table<string, boolean>
local function expiry_conditions(words)
  local set = {}
  for index = 4, #words do
    local option = words[index]:upper()
    if option ~= "NX" and option ~= "XX" and option ~= "GT" and option ~= "LT" then
      fail("ERR Unsupported option %s", words[index])
    end
    set[option] = true
  end
  if set.NX and (set.XX or set.GT or set.LT) then
    fail "ERR NX and XX, GT or LT options at the same time are not compatible"
  elseif set.GT and set.LT then
    fail "ERR GT and LT options at the same time are not compatible"
  end
  return set
end

for prefix, unit in pairs { [""] = 1000, P = 1 } do
  for suffix, relative in pairs { [""] = true, AT = false } do
    define(prefix .. "EXPIRE" .. suffix, -3, "writes", function(db, words)
      local only, amount, now = expiry_conditions(words), integer(words[3]), db.redis:milliseconds()
      local base = relative and now or 0
      if amount > (math.maxinteger - base) // unit or amount < math.mininteger // unit then
        fail("ERR invalid expire time in '%s' command", words[1]:lower())
      end
      local at, value = base + amount * unit, db:find(words[2])
      if not value then
        return 0
      end
      local current = value.expires or math.huge
      if (only.NX and value.expires) or (only.XX and not value.expires) then
        return 0
      elseif (only.GT and at <= current) or (only.LT and at >= current) then
        return 0
      end
      value.expires, db.values[words[2]] = at, at > now and value or nil
      return 1
    end)
  end

  for name, relative in pairs { TTL = true, EXPIRETIME = false } do
    define(prefix .. name, 2, "reads", function(db, words)
      local value = db:find(words[2])
      if not (value and value.expires) then
        return value and -1 or -2
      end
      return (value.expires - (relative and db.redis:milliseconds() or 0) + unit // 2) // unit
    end)
  end
end

define("PERSIST", 2, "writes", function(db, words)
  local value = db:find(words[2])
  if not (value and value.expires) then
    return 0
  end
  value.expires = nil
  return 1
end)
