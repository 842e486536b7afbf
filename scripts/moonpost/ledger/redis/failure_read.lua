-- Reads failure records.
-- ARGV: number of fields, the fields, then keys. Returns: the values for each key.
local ledger = ...
local count = tonumber(ARGV[1])

local reply = {}
for at = count + 2, #ARGV do
  reply[#reply + 1] = redis.call("HMGET", ledger.prefix .. "failure:" .. ARGV[at], unpack(ARGV, 2, count + 1))
end
return reply
