-- Tells which messages may still run again: those with a claim, a retry to come, or an unresolved failure.
-- ARGV: consumer, digests...
-- Returns: the digests of those.
local ledger = ...
local consumer, found = ARGV[1], {}

local states = ledger.call("HMGET", ledger.prefix .. "claims:" .. consumer, unpack(ARGV, 2))
for place = 2, #ARGV do
  local status = ledger.call("HGET", ledger.prefix .. "failure:" .. consumer .. ":" .. ARGV[place], "status")
  if states[place - 1] or (status and status ~= "success") then
    found[#found + 1] = ARGV[place]
  end
end
return found
