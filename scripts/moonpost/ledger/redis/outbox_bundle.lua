-- Accepts a bundle of messages into the outbox, whole or not at all.
-- ARGV: limit, token, bundle, due. Returns: 1, or 0 if the messages must be put one by one.
local ledger = ...
local outbox, token = ledger.prefix .. "outbox", ARGV[2]
local count = ledger.members(token)

if ledger.call("HEXISTS", outbox, token) == 1 then
  return 1
elseif ledger.outbox_size() + count > tonumber(ARGV[1]) or ledger.call("HEXISTS", outbox, token .. "\0\1") == 1 then
  return 0 -- It does not fit, or a first run of this call has been split since.
end
ledger.put(2, 1)
ledger.count("bundled", count - 1)
ledger.count("sent", count)
return 1
