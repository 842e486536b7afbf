-- Announces a worker, forgets those that have fallen silent, and reads what operators have asked for.
-- ARGV: worker id, its report (empty to leave), milliseconds that it lasts.
-- Returns: the newest reload request, the paused consumers, the owners of lines, the timers to run now, the consumers
-- that have workflows, and a canary's order with the milliseconds that it has left.
local ledger = ...
local workers, seen = ledger.prefix .. "workers", ledger.prefix .. "workers:until"

local gone = ledger.call("ZRANGEBYSCORE", seen, "-inf", ledger.whole(ledger.now), "LIMIT", 0, 100)
gone[#gone + 1] = ARGV[1]
ledger.call("HDEL", workers, unpack(gone))
ledger.call("ZREM", seen, unpack(gone))
if ARGV[2] ~= "" then
  ledger.call("HSET", workers, ARGV[1], ARGV[2])
  ledger.call("ZADD", seen, ledger.due(ARGV[3]), ARGV[1])
end
local canary = ledger.call("GET", ledger.prefix .. "canary")
return {
  ledger.call("GET", ledger.prefix .. "reload"),
  ledger.call("SMEMBERS", ledger.prefix .. "paused"),
  ledger.call("SMEMBERS", ledger.prefix .. "lines"),
  ledger.call("SMEMBERS", ledger.prefix .. "timers:asked"),
  ledger.call("SMEMBERS", ledger.prefix .. "workflows"),
  canary,
  canary and (ledger.call("GET", ledger.prefix .. "canary:until") or ledger.now) - ledger.now,
}
