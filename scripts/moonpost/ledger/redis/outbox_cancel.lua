-- Withdraws the delayed sends of one route and id that no scanner has claimed.
-- ARGV: this call's token, the identity that their tokens start with; then, for a cancel that may be late, when
--       it was made (Unix ms) and its token. Returns: how many.
local ledger = ...
local prefix = ledger.prefix
local memo = prefix .. "reply:" .. ARGV[1]

local earlier = ledger.call("GET", memo)
if earlier then
  return tonumber(earlier)
end

---@param token string
---@return boolean
local function is_newer(token)
  if string.sub(token, 15, 24) == string.sub(ARGV[4], 1, 10) then -- Of one process, whose tokens count up.
    return ledger.number(token, 25, 6) > ledger.number(ARGV[4], 11, 6)
  end
  return ledger.number(ledger.call("HGET", prefix .. "outbox", token) or "", 3, 6) > tonumber(ARGV[3])
end

local last = "[" .. ARGV[2] .. string.rep("\255", 16)
local tokens = ledger.call("ZRANGEBYLEX", prefix .. "outbox:delayed", "[" .. ARGV[2], last, "LIMIT", 0, 1000)
for index = ARGV[3] and #tokens or 0, 1, -1 do
  if is_newer(tokens[index]) then
    table.remove(tokens, index)
  end
end
if tokens[1] then
  ledger.call("ZREM", prefix .. "outbox:delayed", unpack(tokens))
  ledger.delete(tokens)
  ledger.call("SET", memo, #tokens, "EX", 120)
end
return #tokens
