-- Stores the data's format and partition count, unless they are stored.
-- ARGV: format, partitions. Returns: the stored format and partitions.
local ledger = ...
local meta = ledger.prefix .. "meta"

local stored = redis.call("HMGET", meta, "format", "partitions")
if not stored[1] then
  redis.call("HSET", meta, "format", ARGV[1], "partitions", ARGV[2])
  return ARGV
end
return stored
