-- Claims failure records that are owed a call of `on_failed` or `on_recovered`, by pushing their due time on.
-- ARGV: most records, milliseconds to push.
-- Returns: milliseconds until the next is due (-1 for none), then for each: key, its next hook, that hook's
--          number, and how often it has failed.
local ledger = ...
local owed = ledger.prefix .. "failures:owed"

local reply = { -1 } ---@type any[]
for _, key in ipairs(redis.call("ZRANGEBYSCORE", owed, "-inf", ledger.whole(ledger.now), "LIMIT", 0, ARGV[1])) do
  local record = redis.call("HMGET", ledger.prefix .. "failure:" .. key, "owed", "paid", "hook_failures")
  local number, last = (tonumber(record[2]) or 0) + 1, #reply
  redis.call("ZADD", owed, ledger.due(ARGV[2]), key)
  reply[last + 1], reply[last + 2] = key, string.sub(record[1] or "", number, number)
  reply[last + 3], reply[last + 4] = number, tonumber(record[3]) or 0
end

local first = redis.call("ZRANGE", owed, 0, 0, "WITHSCORES")
if first[2] then
  reply[1] = math.max(0, tonumber(first[2]) - ledger.now)
end
return reply
