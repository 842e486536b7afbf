-- The in-memory Redis's sorted sets, and their commands for single members. `map` has the scores, `items` the order.

local define = require("moonpost.testing.redis.registry").define
local reply = require "moonpost.testing.redis.reply"

local double, fail = reply.double, reply.fail

local ZADD_OPTIONS = { NX = true, XX = true, GT = true, LT = true, CH = true, INCR = true }

local sorted = {}

---@param set moonpost.testing.Value
---@param member string
---@param score number
---@return integer index Where the member stands, or would.
local function locate(set, member, score)
  local items, map, low, high = set.items, set.map, 1, set.size + 1
  while low < high do
    local middle = (low + high) // 2
    local other = items[middle]
    if map[other] < score or (map[other] == score and other < member) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

---@param set moonpost.testing.Value
---@param member string
---@return integer removed
function sorted.remove(set, member)
  local score = set.map[member]
  if not score then
    return 0
  end
  table.remove(set.items, locate(set, member, score))
  set.map[member], set.size = nil, set.size - 1
  return 1
end

---@param set moonpost.testing.Value
---@param member string
---@param score number
local function put(set, member, score)
  sorted.remove(set, member)
  table.insert(set.items, locate(set, member, score), member)
  set.map[member], set.size = score, set.size + 1
end

---@param db moonpost.testing.Keyspace
---@param words string[]
---@param options table<string, boolean>
---@return any reply
local function add(db, words, options)
  local first, scores = 3, {}
  while words[first] and ZADD_OPTIONS[words[first]:upper()] do
    options[words[first]:upper()], first = true, first + 1
  end
  if first > #words or (#words - first) % 2 == 0 then
    fail(reply.SYNTAX)
  elseif options.NX and options.XX then
    fail "ERR XX and NX options at the same time are not compatible"
  elseif (options.GT and options.LT) or (options.NX and (options.GT or options.LT)) then
    fail "ERR GT, LT, and/or NX options at the same time are not compatible"
  elseif options.INCR and #words > first + 1 then
    fail "ERR INCR option supports a single increment-element pair"
  end
  for index = first, #words, 2 do
    scores[index] = reply.float(words[index])
  end
  local set, count, last = db:open(words[2], "zset"), 0, nil
  for index = first, #words, 2 do
    local member = words[index + 1]
    local old = set.map[member]
    local score = scores[index] + (options.INCR and old or 0)
    if not options[old and "NX" or "XX"] then
      if score ~= score then
        fail "ERR resulting score is not a number (NaN)"
      elseif not old or not ((options.GT and score <= old) or (options.LT and score >= old)) then
        put(set, member, score)
        count, last = count + ((not old or (options.CH and score ~= old)) and 1 or 0), score
      end
    end
  end
  db:tidy(words[2])
  return not options.INCR and count or (last and double(last) or false)
end

define("ZADD", -4, "grows", function(db, words)
  return add(db, words, {})
end)

define("ZINCRBY", 4, "grows", function(db, words)
  return add(db, words, { INCR = true })
end)

define("ZREM", -3, "writes", function(db, words)
  local set, removed = db:read(words[2], "zset"), 0
  for index = 3, #words do
    removed = removed + sorted.remove(set, words[index])
  end
  db:tidy(words[2])
  return removed
end)

define("ZCARD", 2, "reads", function(db, words)
  return db:read(words[2], "zset").size
end)

define("ZSCORE", 3, "reads", function(db, words)
  local score = db:read(words[2], "zset").map[words[3]]
  return score and double(score) or false
end)

define("ZMSCORE", -3, "reads", function(db, words)
  local map, scores = db:read(words[2], "zset").map, {}
  for index = 3, #words do
    scores[index - 2] = map[words[index]] and double(map[words[index]]) or false
  end
  return scores
end)

for name, reverse in pairs { ZRANK = false, ZREVRANK = true } do
  define(name, 3, "reads", function(db, words)
    local set = db:read(words[2], "zset")
    local index = set.map[words[3]] and locate(set, words[3], set.map[words[3]])
    return index and (reverse and set.size - index or index - 1) or false
  end)
end

for name, highest in pairs { ZPOPMIN = false, ZPOPMAX = true } do
  ---@param db moonpost.testing.Keyspace
  ---@param key string
  ---@param count integer
  ---@return string[] popped Members and scores.
  local function pop(db, key, count)
    local set, popped = db:read(key, "zset"), {}
    for index = 1, math.min(count, set.size) do
      local member = set.items[highest and set.size or 1]
      popped[2 * index - 1], popped[2 * index] = member, double(set.map[member])
      sorted.remove(set, member)
    end
    db:tidy(key)
    return popped
  end

  define(name, -2, "writes", function(db, words)
    return words[4] and fail(reply.SYNTAX) or pop(db, words[2], reply.count(words[3] or "1"))
  end)

  define("B" .. name, -3, "blocks", function(db, words, client)
    local seconds = client.timeout(words[#words])
    for index = 2, #words - 1 do
      if db:find(words[index], "zset") then
        return { words[index], table.unpack(pop(db, words[index], 1)) }
      end
    end
    return client:block(seconds)
  end)
end

return sorted
