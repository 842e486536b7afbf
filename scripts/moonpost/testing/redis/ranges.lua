-- The in-memory Redis's commands for ranges of a sorted set: by rank, by score and by member.

local define = require("moonpost.testing.redis.registry").define
local reply = require "moonpost.testing.redis.reply"
local sorted = require "moonpost.testing.redis.sorted"

local fail, integer = reply.fail, reply.integer

---@alias moonpost.testing.By "RANK"|"SCORE"|"LEX"

---@param by moonpost.testing.By
---@param word string
---@return number|string bound An infinite number stands for an open end of a range by member too.
---@return boolean exclusive
local function read_bound(by, word)
  local mark = word:sub(1, 1)
  if by == "SCORE" then
    local number = mark == "(" and word:sub(2) or word
    return number == "" and 0 or reply.float(number, "ERR min or max is not a float"), mark == "("
  elseif word == "-" or word == "+" then
    return word == "-" and -math.huge or math.huge, false
  elseif mark ~= "(" and mark ~= "[" then
    fail "ERR min or max not valid string range item"
  end
  return word:sub(2), mark == "("
end

---@param set moonpost.testing.Value
---@param by moonpost.testing.By
---@param bound any
---@param equal_too boolean
---@return integer count How many members are below the bound.
local function below(set, by, bound, equal_too)
  if by == "LEX" and type(bound) == "number" then
    return bound > 0 and set.size or 0
  end
  local low, high = 0, set.size
  while low < high do
    local middle = (low + high + 1) // 2
    local value = by == "LEX" and set.items[middle] or set.map[set.items[middle]]
    if value < bound or (equal_too and value == bound) then
      low = middle
    else
      high = middle - 1
    end
  end
  return low
end

---@param db moonpost.testing.Keyspace
---@param words string[]
---@param by moonpost.testing.By
---@param reverse? boolean
---@return moonpost.testing.Value set
---@return integer first
---@return integer last
local function span(db, words, by, reverse)
  if by == "RANK" then
    local start, stop, set = integer(words[3]), integer(words[4]), db:read(words[2], "zset")
    local first, last = reply.range(start, stop, set.size)
    return set, reverse and set.size + 1 - last or first, reverse and set.size + 1 - first or last
  end
  local min, above_min = read_bound(by, words[reverse and 4 or 3])
  local max, below_max = read_bound(by, words[reverse and 3 or 4])
  local set = db:read(words[2], "zset")
  return set, below(set, by, min, above_min) + 1, below(set, by, max, not below_max)
end

---@param db moonpost.testing.Keyspace
---@param words string[]
---@param by? moonpost.testing.By Fixed by the command's name, or else open to its options.
---@param reverse? boolean
---@return string[]
local function range(db, words, by, reverse)
  local index, offset, count, scores = 5, 0, -1, false
  while words[index] do
    local option = words[index]:upper()
    if option == "WITHSCORES" then
      scores = true
    elseif option == "LIMIT" and words[index + 2] then
      offset, count, index = integer(words[index + 1]), integer(words[index + 2]), index + 2
    elseif option == "REV" and reverse == nil then
      reverse = true
    elseif (option == "BYSCORE" or option == "BYLEX") and not by then
      by = option:sub(3)
    else
      fail(reply.SYNTAX)
    end
    index = index + 1
  end
  by = by or "RANK"
  if by == "RANK" and count ~= -1 then
    fail "ERR syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX"
  elseif by == "LEX" and scores then
    fail "ERR syntax error, WITHSCORES not supported in combination with BYLEX"
  end
  local set, first, last = span(db, words, by, reverse)
  local found, available = {}, last - first + 1
  offset = by == "RANK" and 0 or offset
  available = offset < 0 and 0 or available - offset
  for step = offset, offset + (count < 0 and available or math.min(count, available)) - 1 do
    local member = set.items[reverse and last - step or first + step]
    found[#found + 1] = member
    found[#found + 1] = scores and reply.double(set.map[member]) or nil
  end
  return found
end

define("ZRANGE", -4, "reads", function(db, words)
  return range(db, words)
end)

define("ZREVRANGE", -4, "reads", function(db, words)
  return range(db, words, "RANK", true)
end)

for by, counter in pairs { SCORE = "ZCOUNT", LEX = "ZLEXCOUNT" } do
  for prefix, reverse in pairs { Z = false, ZREV = true } do
    define(prefix .. "RANGEBY" .. by, -4, "reads", function(db, words)
      return range(db, words, by, reverse)
    end)
  end

  define(counter, 4, "reads", function(db, words)
    local _, first, last = span(db, words, by)
    return math.max(0, last - first + 1)
  end)
end

for _, by in ipairs { "RANK", "SCORE", "LEX" } do
  define("ZREMRANGEBY" .. by, 4, "writes", function(db, words)
    local set, first, last = span(db, words, by)
    for index = last, first, -1 do
      sorted.remove(set, set.items[index])
    end
    db:tidy(words[2])
    return math.max(0, last - first + 1)
  end)
end
