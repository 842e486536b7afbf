-- The in-memory Redis's KEYS and SCAN family. A scan goes through the names in order, COUNT at a time.

local define = require("moonpost.testing.redis.registry").define
local glob = require "moonpost.testing.redis.glob"
local list = require "moonpost.testing.list"
local reply = require "moonpost.testing.redis.reply"
local text = require "moonpost.text"

-- Redis returns a collection up to this size in one page, whatever COUNT says.
local SMALL = 128

define("KEYS", 2, "reads", function(db, words)
  return list.filter(db:keys(), function(key)
    return glob(words[2], key)
  end)
end)

---@param words string[]
---@param first integer
---@return { MATCH: string, COUNT: integer, TYPE: string? }
local function read_options(words, first)
  local options = { MATCH = "*", COUNT = 10 }
  for index = first, #words, 2 do
    local option, word = words[index]:upper(), words[index + 1]
    if not word or not (options[option] or (option == "TYPE" and first == 3)) then
      reply.fail(reply.SYNTAX)
    end
    options[option] = option == "COUNT" and reply.integer(word) or word
  end
  return options.COUNT >= 1 and options or reply.fail(reply.SYNTAX)
end

---@param word string
---@return integer
local function read_cursor(word)
  return word:find "^%d+$" and math.tointeger(tonumber(word)) or reply.fail "ERR invalid cursor"
end

---@param redis moonpost.testing.Redis
---@param names string[] Sorted.
---@param cursor integer
---@param count integer
---@param pattern string
---@return string cursor
---@return string[] names
local function page(redis, names, cursor, count, pattern)
  local after, found = redis.cursors[cursor], {}
  for index, name in ipairs(names) do
    if not after or name > after then
      found[#found + 1], count = glob(pattern, name) and name or nil, count - 1
      if count == 0 and index < #names then
        redis.cursors[#redis.cursors + 1] = name
        return tostring(#redis.cursors), found
      end
    end
  end
  return "0", found
end

define("SCAN", -2, "reads", function(db, words)
  local start, options = read_cursor(words[2]), read_options(words, 3)
  local cursor, keys = page(db.redis, db:keys(), start, options.COUNT, options.MATCH)
  keys = list.filter(keys, function(key)
    return not options.TYPE or db.values[key].kind == options.TYPE:lower()
  end)
  return { cursor, keys }
end)

for name, kind in pairs { HSCAN = "hash", SSCAN = "set", ZSCAN = "zset" } do
  define(name, -3, "reads", function(db, words)
    local start, value = read_cursor(words[3]), db:find(words[2], kind)
    if not value then
      return { "0", {} }
    end
    local options, found = read_options(words, 4), {}
    local small = value.size <= SMALL
    local names = small and start == 0 and kind ~= "set" and value.items or text.keys(value.map)
    local cursor, members = page(db.redis, names, start, small and SMALL or options.COUNT, options.MATCH)
    for _, member in ipairs(members) do
      found[#found + 1] = member
      found[#found + 1] = kind == "hash" and value.map[member]
        or kind == "zset" and reply.double(value.map[member])
        or nil
    end
    return { cursor, found }
  end)
end
