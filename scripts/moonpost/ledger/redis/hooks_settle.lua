-- Records how calls of `on_failed` and `on_recovered` ended.
-- ARGV: for each: key, the hook's number, how often it has now failed (0 if it succeeded), ms until the next try.
local ledger = ...
local owed = ledger.prefix .. "failures:owed"

for at = 1, #ARGV, 4 do
  local key, number = ARGV[at], tonumber(ARGV[at + 1])
  local record = ledger.prefix .. "failure:" .. key
  local stored = redis.call("HMGET", record, "owed", "paid")
  if not stored[1] then
    redis.call("ZREM", owed, key)
  elseif (tonumber(stored[2]) or 0) < number then
    local paid = math.min(#stored[1], ARGV[at + 2] == "0" and number or number - 1)
    redis.call("HSET", record, "paid", ledger.whole(paid), "hook_failures", ARGV[at + 2])
    if paid < #stored[1] then
      redis.call("ZADD", owed, ledger.due(ARGV[at + 3]), key)
    else
      redis.call("ZREM", owed, key)
    end
  end
end
return 1
