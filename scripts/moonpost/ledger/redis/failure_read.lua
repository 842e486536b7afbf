-- Reads failure records.
-- ARGV: number of fields, the fields, then keys. Returns: for each key, the values and then the size of its messages.
local ledger = ...
local count = tonumber(ARGV[1])

local reply = {}
for at = count + 2, #ARGV do
  local values = ledger.call("HMGET", ledger.prefix .. "failure:" .. ARGV[at], unpack(ARGV, 2, count + 1))
  values[count + 1], reply[#reply + 1] = ledger.failure_size(ARGV[at]), values
end
return reply
