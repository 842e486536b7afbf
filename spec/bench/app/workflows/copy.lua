-- Begins one workflow, and copies what Redis holds of it until COUNT wait. Going through the broker takes far longer.

local moonpost = require "moonpost"

local COPY = [[
local records, claims = KEYS[1] .. "waiting:order", KEYS[1] .. "claims:order"
local record, state = redis.call("HGET", records, ARGV[1]), redis.call("HGET", claims, ARGV[1])
local deadline = redis.call("ZSCORE", records .. ":deadlines", ARGV[1])
for n = ARGV[2] + 0, ARGV[3] + 0 do
  local random = string.gsub(redis.sha1hex(n), "..", function(hex) return string.char(tonumber(hex, 16)) end)
  local digest = string.sub(random, 1, 14)
  redis.call("HSET", records, digest, record)
  redis.call("HSET", claims, digest, state)
  redis.call("ZADD", records .. ":deadlines", string.format("%d", deadline + n), digest)
  local waiter = digest .. string.sub(state, -8, -5) .. "paid 0"
  redis.call("ZADD", KEYS[1] .. "waiters:order", 0, string.sub(random, 11) .. waiter)
end
return redis.call("HINCRBY", KEYS[1] .. "totals", "waiting:order", ARGV[3] - ARGV[2] + 1)
]]

local redis, count, digest = moonpost.redis.call, math.tointeger(arg[1]), nil
moonpost.send("order", { n = 0, pad = ("x"):rep(236) })
while not digest do
  moonpost.sleep "10ms"
  digest = redis("ZRANGE", "{$APP:0}:waiting:order:deadlines", 0, 0)[1]
end
for first = 2, count, 1000 do
  redis("EVAL", COPY, 1, "{$APP:0}:", digest, first, math.min(count, first + 999))
end
