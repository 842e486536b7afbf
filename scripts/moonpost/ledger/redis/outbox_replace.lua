-- Rewrites records that are still in the outbox, after a refused publish.
-- ARGV: token, record, due for each.
local ledger = ...

ledger.loosen(1, 3)
for at = 1, #ARGV, 3 do
  if ledger.call("HEXISTS", ledger.prefix .. "outbox", ARGV[at]) == 1 then
    ledger.call("HSET", ledger.prefix .. "outbox", ARGV[at], ARGV[at + 1])
    ledger.call("ZADD", ledger.prefix .. "outbox:due", ledger.due(ARGV[at + 2]), ARGV[at])
  end
end
return 1
