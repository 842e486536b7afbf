-- Moves a start that a key's rate limit has counted to now, since its message was held up after it was taken.
-- ARGV: owner, key, the rate limit, its window ms, the time at which it was counted or 0.
-- Returns: 0, or the ms until the limit allows a start.
local ledger = ...
local call, starts = ledger.call, ledger.prefix .. "lines:" .. ARGV[1] .. ":starts:" .. ARGV[2]

call("LREM", starts, 1, ARGV[5])
local oldest = tonumber(call("LINDEX", starts, -ARGV[3]))
if oldest and oldest + ARGV[4] > ledger.now then
  return math.min(oldest, ledger.now) + ARGV[4] - ledger.now
end
call("RPUSH", starts, ledger.whole(ledger.now))
call("LTRIM", starts, -ARGV[3], -1)
call("PEXPIRE", starts, ARGV[4])
return 0
