-- Puts retries in the outbox, whatever its limit. Until one is due it counts as its consumer's, and not as the outbox's.
-- ARGV: for each: token, record, due, consumer.
local ledger = ...
local parked = ledger.prefix .. "outbox:parked"

for at = 1, #ARGV, 4 do
  local token, due, consumer = ARGV[at], ledger.due(ARGV[at + 2]), ARGV[at + 3]
  ledger.put(at, 1)
  ledger.call("ZADD", parked, due, token .. consumer)
  ledger.call("ZADD", parked .. ":" .. consumer, due, token)
  ledger.call("HSETNX", ledger.prefix .. "totals", "retried:" .. consumer, 0) -- The totals list the consumers.
end
return 1
