-- The in-memory Redis's commands for sets. Redis promises no order of members; here they come sorted.

local define = require("moonpost.testing.redis.registry").define
local list = require "moonpost.testing.list"
local reply = require "moonpost.testing.redis.reply"
local text = require "moonpost.text"

---@param set moonpost.testing.Value
---@param member string
---@param present true|nil
---@return integer changed
local function mark(set, member, present)
  if set.map[member] == present then
    return 0
  end
  set.map[member], set.size = present, set.size + (present and 1 or -1)
  return 1
end

for name, effect in pairs { SADD = "grows", SREM = "writes" } do
  define(name, -3, effect, function(db, words)
    local set, changed = db:open(words[2], "set"), 0
    for index = 3, #words do
      changed = changed + mark(set, words[index], name == "SADD" or nil)
    end
    db:tidy(words[2])
    return changed
  end)
end

define("SCARD", 2, "reads", function(db, words)
  return db:read(words[2], "set").size
end)

define("SISMEMBER", 3, "reads", function(db, words)
  return db:read(words[2], "set").map[words[3]] and 1 or 0
end)

define("SMISMEMBER", -3, "reads", function(db, words)
  local map, found = db:read(words[2], "set").map, {}
  for index = 3, #words do
    found[index - 2] = map[words[index]] and 1 or 0
  end
  return found
end)

define("SMEMBERS", 2, "reads", function(db, words)
  return text.keys(db:read(words[2], "set").map)
end)

define("SMOVE", 4, "writes", function(db, words)
  local source = db:find(words[2], "set")
  if not (source and db:read(words[3], "set") and source.map[words[4]]) then
    return 0
  end
  mark(source, words[4], nil)
  mark(db:open(words[3], "set"), words[4], true)
  db:tidy(words[2])
  return 1
end)

for name, effect in pairs { SPOP = "writes", SRANDMEMBER = "reads" } do
  define(name, -2, effect, function(db, words)
    if words[4] then
      reply.fail(reply.SYNTAX)
    end
    local count = words[3] and (name == "SPOP" and reply.count or reply.integer)(words[3]) or 1
    local set, chosen = db:read(words[2], "set"), {}
    local members = text.keys(set.map)
    while members[1] and #chosen < math.abs(count) do
      local index = db.redis.random:between(1, #members)
      chosen[#chosen + 1] = count < 0 and members[index] or table.remove(members, index)
      if name == "SPOP" then
        mark(set, chosen[#chosen], nil)
      end
    end
    db:tidy(words[2])
    return words[3] and chosen or chosen[1] or false
  end)
end

---@param db moonpost.testing.Keyspace
---@param operation string
---@param words string[]
---@param first integer
---@return string[] members
local function combine(db, operation, words, first)
  local holders, base = {}, db:read(words[first], "set").map
  for index = first, #words do
    for member in pairs(db:read(words[index], "set").map) do
      holders[member] = (holders[member] or 0) + 1
    end
  end
  return list.filter(text.keys(holders), function(member)
    return operation == "SUNION"
      or (base[member] and holders[member] == (operation == "SDIFF" and 1 or #words - first + 1))
  end)
end

for _, name in ipairs { "SUNION", "SINTER", "SDIFF" } do
  define(name, -2, "reads", function(db, words)
    return combine(db, name, words, 2)
  end)

  define(name .. "STORE", -3, "grows", function(db, words)
    local members = combine(db, name, words, 3)
    db.values[words[2]] = nil
    for _, member in ipairs(members) do
      mark(db:open(words[2], "set"), member, true)
    end
    return #members
  end)
end
