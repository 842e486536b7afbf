-- A script of the ledger sees and leaves the same data whether its writes are gathered or sent one by one.

local Random = require "moonpost.testing.random"
local host = require "moonpost.host"
local support = require "spec.support"

local FOLDER = host.system.scripts .. "/moonpost/ledger/redis/"
local GATHERING = support.read(FOLDER .. "prelude_calls.lua")
local ONE_BY_ONE = [[
local ledger = { call = redis.call, flush = function() end }
function ledger.write(command, key, first, second) redis.call(command, key, unpack { first, second }) end
function ledger.get(key, field) return redis.call("HGET", key, field) end
function ledger.add(key, field, amount, sparse)
  if redis.call("HINCRBY", key, field, amount) == 0 and sparse then redis.call("HDEL", key, field) end
end
return ledger
]]
-- ARGV has an action, a field and a number for each turn. It returns all that it has read, and then what is stored.
local PLAY = [[
local seen, hash, set, counts, sparse = {}, KEYS[1] .. "h", KEYS[1] .. "z", KEYS[1] .. "c", KEYS[1] .. "s"
local actions = {
  hset = function(field, n) ledger.write("HSET", hash, field, n) end,
  zadd = function(field, n) ledger.write("ZADD", set, n, field) end,
  zrem = function(field) ledger.write("ZREM", set, field) end,
  add = function(field, n) ledger.add(counts, field, n - 2) end,
  up_and_down = function(field, n) ledger.add(sparse, field, 2); ledger.add(sparse, field, n + 0 > 1 and -2 or 0) end,
  get = function(field) return ledger.get(hash, field) end,
  hdel = function(field) return ledger.call("HDEL", hash, field) end,
  score = function(field) return ledger.call("ZSCORE", set, field) end,
  count = function(field) return ledger.call("HGET", counts, field) end,
}
for at = 1, #ARGV, 3 do
  seen[#seen + 1] = actions[ ARGV[at] ](ARGV[at + 1], ARGV[at + 2]) or false
end
ledger.flush()
for field = 1, 12 do
  for _, key in ipairs { hash, counts, sparse } do seen[#seen + 1] = redis.call("HGET", key, field) end
end
return { seen, redis.call("ZRANGE", set, 0, -1, "WITHSCORES"), redis.call("HLEN", counts) }
]]
local ACTIONS = { "hset", "hset", "zadd", "zadd", "zrem", "add", "add", "up_and_down", "get", "hdel", "score", "count" }

describe("the ledger's gathered writes", function()
  local function same_both_ways(redis, name, turns)
    local function play(calls, key)
      return redis("EVAL", ("local ledger = (function() %s end)() %s"):format(calls, PLAY), 1, key, table.unpack(turns))
    end
    assert.same(play(ONE_BY_ONE, name .. " direct"), play(GATHERING, name .. " gathered"), name)
  end

  it("change nothing that a script reads or leaves, also past the size of one command", function()
    local redis, long = support.redis(support.servers.redis().url), {}
    for seed = 1, 50 do
      local random, turns = Random.new(seed), {}
      for at = 1, 600, 3 do
        turns[at], turns[at + 1], turns[at + 2] = random:pick(ACTIONS), random:next() % 12 + 1, random:next() % 5
      end
      same_both_ways(redis, "seed " .. seed, turns)
    end
    for at = 1, 15000, 3 do
      long[at], long[at + 1], long[at + 2] = "zadd", at, at
    end
    same_both_ways(redis, "long", long)
  end)

  it("are passed by no script", function()
    for _, file in ipairs(assert(host.files.list(FOLDER))) do
      local source = support.read(FOLDER .. file):gsub('redis%.call "TIME"', "")
      assert.equal(file == "prelude_calls.lua", source:find "redis%.call" ~= nil, file)
    end
  end)
end)
