-- Tells for each due check whether all its receipts are there. Those that are, are let go sooner.
-- ARGV: milliseconds to keep complete receipts, then digest and expected consumers (one to a line) for each.
-- Returns: 1 or 0 for each.
local ledger = ...

local reply = {}
for at = 2, #ARGV, 2 do
  local complete = ledger.receipted(ARGV[at], ARGV[at + 1])
  if complete then
    ledger.call("PEXPIRE", ledger.prefix .. "receipts:" .. ARGV[at], ARGV[1])
    ledger.resolve("@check:" .. ARGV[at])
  end
  reply[#reply + 1] = complete and 1 or 0
end
return reply
