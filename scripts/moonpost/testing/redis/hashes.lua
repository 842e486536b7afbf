-- The in-memory Redis's commands for hashes. Fields keep their order of arrival, as those of a small real hash do.

local counters = require "moonpost.testing.redis.counters"
local define = require("moonpost.testing.redis.registry").define
local list = require "moonpost.testing.list"
local reply = require "moonpost.testing.redis.reply"

---@param hash moonpost.testing.Value
---@param field string
---@param text string
---@return integer added
local function put(hash, field, text)
  local added = hash.map[field] and 0 or 1
  hash.map[field], hash.size = text, hash.size + added
  if added == 1 then
    hash.items[hash.size] = field
  end
  return added
end

for _, name in ipairs { "HSET", "HMSET" } do
  define(name, -4, "grows", function(db, words)
    if #words % 2 == 1 then
      reply.fail_arity(name)
    end
    local hash, added = db:open(words[2], "hash"), 0
    for index = 3, #words, 2 do
      added = added + put(hash, words[index], words[index + 1])
    end
    return name == "HSET" and added or reply.OK
  end)
end

define("HSETNX", 4, "grows", function(db, words)
  local hash = db:open(words[2], "hash")
  return hash.map[words[3]] and 0 or put(hash, words[3], words[4])
end)

define("HGET", 3, "reads", function(db, words)
  return db:read(words[2], "hash").map[words[3]] or false
end)

define("HMGET", -3, "reads", function(db, words)
  local map, texts = db:read(words[2], "hash").map, {}
  for index = 3, #words do
    texts[index - 2] = map[words[index]] or false
  end
  return texts
end)

define("HDEL", -3, "writes", function(db, words)
  local hash = db:read(words[2], "hash")
  local before = hash.size
  for index = 3, #words do
    if hash.map[words[index]] then
      hash.map[words[index]], hash.size = nil, hash.size - 1
      list.remove(hash.items, words[index])
    end
  end
  db:tidy(words[2])
  return before - hash.size
end)

define("HEXISTS", 3, "reads", function(db, words)
  return db:read(words[2], "hash").map[words[3]] and 1 or 0
end)

define("HLEN", 2, "reads", function(db, words)
  return db:read(words[2], "hash").size
end)

define("HSTRLEN", 3, "reads", function(db, words)
  return #(db:read(words[2], "hash").map[words[3]] or "")
end)

for _, name in ipairs { "HKEYS", "HVALS", "HGETALL" } do
  define(name, 2, "reads", function(db, words)
    local hash, found = db:read(words[2], "hash"), {}
    for _, field in ipairs(hash.items) do
      found[#found + 1] = name ~= "HVALS" and field or nil
      found[#found + 1] = name ~= "HKEYS" and hash.map[field] or nil
    end
    return found
  end)
end

define("HINCRBY", 4, "grows", function(db, words)
  local step, hash = reply.integer(words[4]), db:open(words[2], "hash")
  local sum = counters.add(reply.integer(hash.map[words[3]] or "0", "ERR hash value is not an integer"), step)
  put(hash, words[3], tostring(sum))
  return sum
end)

define("HINCRBYFLOAT", 4, "grows", function(db, words)
  if math.abs(reply.float(words[4])) == math.huge then
    reply.fail "ERR value is NaN or Infinity"
  end
  local current = db:read(words[2], "hash").map[words[3]] or "0"
  reply.float(current, "ERR hash value is not a float")
  local sum = counters.add_floats(db.redis, current, words[4])
  put(db:open(words[2], "hash"), words[3], sum)
  return sum
end)
