-- Adds events to the timelines of traced messages.
-- ARGV: most events per message, milliseconds to keep them, then digest of the id and event for each.
local ledger = ...

for at = 3, #ARGV, 2 do
  local timeline = ledger.prefix .. "timeline:" .. ARGV[at]
  ledger.call("RPUSH", timeline, ledger.whole(ledger.now) .. " " .. ARGV[at + 1])
  ledger.call("LTRIM", timeline, "-" .. ARGV[1], -1)
  ledger.call("PEXPIRE", timeline, ARGV[2])
end
return 1
