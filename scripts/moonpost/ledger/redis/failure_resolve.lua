-- Turns a failure record to `success`, where that is known from outside the commit.
-- ARGV: key.
local ledger = ...
local key = ARGV[1]

local consumer = ledger.call("HGET", ledger.prefix .. "failure:" .. key, "consumer")
ledger.resolve(key)
if consumer and consumer ~= "" then
  ledger.call("HDEL", ledger.prefix .. "claims:" .. consumer, string.sub(key, -14))
  ledger.drop_notes(string.sub(key, 1, -16), { string.sub(key, -14) })
end
return 1
