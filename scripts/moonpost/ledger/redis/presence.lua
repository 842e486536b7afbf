-- Announces a worker, forgets those that have fallen silent, and reads what operators have asked for.
-- ARGV: worker id, its report (empty to leave), milliseconds that it lasts.
-- Returns: the newest reload request, the paused consumers, the owners of lines, the timers to run now, the consumers
-- that have workflows, and a canary's order with the milliseconds that it has left.
local ledger = ...
local workers, seen = ledger.prefix .. "workers", ledger.prefix .. "workers:until"

local gone = redis.call("ZRANGEBYSCORE", seen, "-inf", ledger.whole(ledger.now), "LIMIT", 0, 100)
gone[#gone + 1] = ARGV[1]
redis.call("HDEL", workers, unpack(gone))
redis.call("ZREM", seen, unpack(gone))
if ARGV[2] ~= "" then
  redis.call("HSET", workers, ARGV[1], ARGV[2])
  redis.call("ZADD", seen, ledger.due(ARGV[3]), ARGV[1])
end
local canary = redis.call("GET", ledger.prefix .. "canary")
return {
  redis.call("GET", ledger.prefix .. "reload"),
  redis.call("SMEMBERS", ledger.prefix .. "paused"),
  redis.call("SMEMBERS", ledger.prefix .. "lines"),
  redis.call("SMEMBERS", ledger.prefix .. "timers:asked"),
  redis.call("SMEMBERS", ledger.prefix .. "workflows"),
  canary,
  canary and (redis.call("GET", ledger.prefix .. "canary:until") or ledger.now) - ledger.now,
}
