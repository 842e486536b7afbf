-- Extends the leases that are still their holder's.
-- ARGV: consumer, lease ms, then digest and token for each.
local ledger = ...
local claims = ledger.prefix .. "claims:" .. ARGV[1]
local lease_end = string.format("%013d", ledger.now + tonumber(ARGV[2]))

for at = 3, #ARGV, 2 do
  local state, token = ledger.call("HGET", claims, ARGV[at]), ARGV[at + 1]
  if state and string.sub(state, 1, 16) == token and tonumber(string.sub(state, 17, ledger.FRESH)) > 0 then
    ledger.call("HSET", claims, ARGV[at], token .. lease_end .. string.sub(state, ledger.FRESH + 1))
  end
end
return 1
