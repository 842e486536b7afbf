-- Reads the messages of one failure record, all as of one moment.
-- ARGV: its key, and the consumer whose state is wanted or "".
-- Returns: the notice, the original and the replacement, each of which may be missing; and what `ledger.describe` gives.
local ledger = ...
local key, consumer = ARGV[1], ARGV[2]

local reply = ledger.call("HMGET", ledger.prefix .. "failure:" .. key, "notice", "original", "replacement")
if consumer ~= "" then
  local digest = string.sub(key, -14)
  local packed = ledger.call("HGET", ledger.prefix .. "claims:" .. consumer, digest)
  reply[4] = ledger.describe(consumer, digest, ledger.state(packed), packed ~= false)
end
return reply
