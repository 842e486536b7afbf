-- The in-memory Redis's commands for lists.

local define = require("moonpost.testing.redis.registry").define
local list = require "moonpost.testing.list"
local reply = require "moonpost.testing.redis.reply"

local fail, integer = reply.fail, reply.integer

---@param db moonpost.testing.Keyspace
---@param key string
---@param left boolean
---@param item string
---@return integer size
local function push(db, key, left, item)
  local value = db:open(key, "list")
  value.size = value.size + 1
  table.insert(value.items, left and 1 or value.size, item)
  return value.size
end

---@param value moonpost.testing.Value Not empty.
---@param left boolean
---@return string
local function pop(value, left)
  value.size = value.size - 1
  return table.remove(value.items, left and 1 or value.size + 1)
end

---@param db moonpost.testing.Keyspace
---@param key string
---@param items string[]
local function replace(db, key, items)
  local value = db:open(key, "list")
  value.items, value.size = items, #items
  db:tidy(key)
end

for side, left in pairs { L = true, R = false } do
  for _, suffix in ipairs { "", "X" } do
    define(side .. "PUSH" .. suffix, -3, "grows", function(db, words)
      local size = 0
      for index = 3, (suffix == "" or db:find(words[2], "list")) and #words or 0 do
        size = push(db, words[2], left, words[index])
      end
      return size
    end)
  end

  define(side .. "POP", -2, "writes", function(db, words)
    if words[4] then
      reply.fail_arity(words[1])
    end
    local count, value, items = words[3] and reply.count(words[3]), db:find(words[2], "list"), {}
    if not value then
      return false
    end
    for index = 1, math.min(count or 1, value.size) do
      items[index] = pop(value, left)
    end
    db:tidy(words[2])
    return count and items or items[1]
  end)

  define("B" .. side .. "POP", -3, "blocks", function(db, words, client)
    local seconds = client.timeout(words[#words])
    for index = 2, #words - 1 do
      local key = words[index]
      local value = db:find(key, "list")
      if value then
        local item = pop(value, left)
        db:tidy(key)
        return { key, item }
      end
    end
    return client:block(seconds)
  end)
end

---@param word string
---@return boolean
local function is_left(word)
  return word:upper() == "LEFT" or (word:upper() ~= "RIGHT" and fail(reply.SYNTAX))
end

for name, arity in pairs { RPOPLPUSH = 3, BRPOPLPUSH = 4, LMOVE = 5, BLMOVE = 6 } do
  define(name, arity, name:find "^B" and "blocks" or "grows", function(db, words, client)
    local from_left, to_left = arity >= 5 and is_left(words[4]), arity < 5 or is_left(words[5])
    local seconds = name:find "^B" and client.timeout(words[arity])
    local source = db:find(words[2], "list")
    if not source then
      return seconds and client:block(seconds) or false
    end
    db:find(words[3], "list")
    local item = pop(source, from_left)
    push(db, words[3], to_left, item)
    db:tidy(words[2])
    return item
  end)
end

define("LLEN", 2, "reads", function(db, words)
  return db:read(words[2], "list").size
end)

---@param db moonpost.testing.Keyspace
---@param words string[]
---@return string[]
local function slice(db, words)
  local start, stop, value = integer(words[3]), integer(words[4]), db:read(words[2], "list")
  local first, last = reply.range(start, stop, value.size)
  return table.move(value.items, first, last, 1, {})
end

define("LRANGE", 4, "reads", slice)

define("LTRIM", 4, "writes", function(db, words)
  replace(db, words[2], slice(db, words))
  return reply.OK
end)

---@param value moonpost.testing.Value
---@param word string
---@return integer
local function position(value, word)
  local index = integer(word)
  return (index < 0 and index + value.size or index) + 1
end

define("LINDEX", 3, "reads", function(db, words)
  local value = db:find(words[2], "list")
  return value and value.items[position(value, words[3])] or false
end)

define("LSET", 4, "grows", function(db, words)
  local value = db:find(words[2], "list") or fail "ERR no such key"
  local index = position(value, words[3])
  value.items[index] = value.items[index] and words[4] or fail "ERR index out of range"
  return reply.OK
end)

define("LINSERT", 5, "grows", function(db, words)
  local offset = ({ BEFORE = 0, AFTER = 1 })[words[3]:upper()] or fail(reply.SYNTAX)
  local value = db:read(words[2], "list")
  local index = list.find(value.items, words[4])
  if not index then
    return value.size == 0 and 0 or -1
  end
  table.insert(value.items, index + offset, words[5])
  value.size = value.size + 1
  return value.size
end)

define("LREM", 4, "writes", function(db, words)
  local count, value, doomed, removed = integer(words[3]), db:read(words[2], "list"), {}, 0
  for step = 1, value.size do
    local index = count < 0 and value.size + 1 - step or step
    if value.items[index] == words[4] and (count == 0 or removed ~= math.abs(count)) then
      doomed[index], removed = true, removed + 1
    end
  end
  local kept = {}
  for index, item in ipairs(value.items) do
    kept[#kept + 1] = not doomed[index] and item or nil
  end
  replace(db, words[2], kept)
  return removed
end)
