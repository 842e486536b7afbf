-- Adds a sample to each of the charts' series, unless its last one is too recent, and drops those that are too old.
-- ARGV: the sample, its time; then for each series its key, the least gap, and how long it keeps. All in milliseconds.
local ledger = ...
local at = tonumber(ARGV[2])

for index = 3, #ARGV, 3 do
  local key, gap, keep = ledger.prefix .. ARGV[index], ARGV[index + 1], ARGV[index + 2]
  -- These deletions come first, so that a full Redis takes the write: the charts are needed then, and are bounded.
  ledger.call("ZREMRANGEBYSCORE", key, "-inf", ledger.whole(at - keep))
  ledger.call("ZREMRANGEBYSCORE", key, ledger.whole(ledger.now + 1), "+inf") -- The clock has been set back.
  if ledger.call("ZCOUNT", key, ledger.whole(at - gap + 1), "+inf") == 0 then
    ledger.call("ZADD", key, ARGV[2], ARGV[1])
    ledger.call("PEXPIRE", key, keep)
  end
end
return 1
