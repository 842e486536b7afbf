-- Withdraws the delayed sends of one route and id that no scanner has claimed.
-- ARGV: this call's token, the identity that their tokens start with. Returns: how many.
local ledger = ...
local prefix = ledger.prefix
local memo = prefix .. "reply:" .. ARGV[1]

local earlier = redis.call("GET", memo)
if earlier then
  return tonumber(earlier)
end

local last = "[" .. ARGV[2] .. string.rep("\255", 16)
local tokens = redis.call("ZRANGEBYLEX", prefix .. "outbox:delayed", "[" .. ARGV[2], last, "LIMIT", 0, 1000)
if tokens[1] then
  redis.call("ZREM", prefix .. "outbox:delayed", unpack(tokens))
  ledger.delete(tokens)
  redis.call("SET", memo, #tokens, "EX", 120)
end
return #tokens
