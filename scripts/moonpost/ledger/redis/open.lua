-- Stores the data's format and partition count, unless they are stored.
-- ARGV: format, partitions. Returns: the stored format and partitions.
local ledger = ...
local meta = ledger.prefix .. "meta"

-- Redis has no rollback, so a command that the user's ACL denies would leave half of a transition behind. These are
-- all that a script calls after its first write, each with a valid number of arguments.
local NEEDED = "EXISTS k,GET k,HDEL k 0,HEXISTS k 0,HGET k 0,HINCRBY k 0 0,HMGET k 0,HSET k 0 0,HSETNX k 0 0,LPOP k,"
  .. "LTRIM k 0 0,PEXPIRE k 0,PEXPIREAT k 0,RPUSH k 0,SADD k 0,SET k 0,SISMEMBER k 0,SMEMBERS k,SMISMEMBER k 0,"
  .. "SREM k 0,UNLINK k,ZADD k 0 0,ZRANGE k 0 0,ZRANGEBYSCORE k 0 0,ZREM k 0,ZSCORE k 0"
for command in string.gmatch(rawget(redis, "acl_check_cmd") and NEEDED or "", "[^,]+") do
  local words = {}
  for word in string.gmatch(command, "%S+") do
    words[#words + 1] = word == "k" and meta or word
  end
  if not redis.acl_check_cmd(unpack(words)) then
    return redis.error_reply("NOPERM this user may not run " .. words[1] .. " on the app's keys (allow it in the ACL)")
  end
end

local stored = ledger.call("HMGET", meta, "format", "partitions")
if not stored[1] then
  ledger.call("HSET", meta, "format", ARGV[1], "partitions", ARGV[2])
  return ARGV
end
return stored
