-- Deletes a failure record, and with it the message's round, attempts and steps.
-- ARGV: key, the round that the caller saw. Returns: 1, or 0 if the record has changed meanwhile.
local ledger = ...
local key = ARGV[1]

local old = redis.call("HMGET", ledger.prefix .. "failure:" .. key, "status", "round", "stage", "consumer")
if not old[1] then
  return 1
elseif old[2] ~= ARGV[2] then
  return 0
end

ledger.remove(key)
if old[3] == "consume" and old[1] ~= "success" then
  redis.call("HDEL", ledger.prefix .. "claims:" .. old[4], string.sub(key, -14))
  redis.call("UNLINK", ledger.prefix .. "notes:" .. key)
end
return 1
