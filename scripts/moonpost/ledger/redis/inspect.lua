-- Reads what the ledger knows of messages.
-- ARGV: for each: consumer, digest. Returns: for each, what `ledger.describe` does.
local ledger = ...

local reply = {}
for at = 1, #ARGV, 2 do
  local consumer, digest = ARGV[at], ARGV[at + 1]
  local packed = ledger.call("HGET", ledger.prefix .. "claims:" .. consumer, digest)
  reply[#reply + 1] = ledger.describe(consumer, digest, ledger.state(packed), packed ~= false)
end
return reply
