-- Claims due outbox records by pushing their due time on.
-- ARGV: most records, most bytes, milliseconds to push.
-- Returns: milliseconds until the next record is due (-1 for none), then token and record for each.
local ledger = ...
local outbox, dues = ledger.prefix .. "outbox", ledger.prefix .. "outbox:due"

local reply, tokens, pushes, bytes = { -1 }, {}, {}, 0 ---@type any[], string[], string[], integer
local most, most_bytes, later = tonumber(ARGV[1]), tonumber(ARGV[2]), ledger.due(ARGV[3])

---@param token string
local function take(token)
  if #tokens >= most or bytes >= most_bytes then
    return
  end
  local members = ledger.members(token) and ledger.split(token) or {}
  for _, member in ipairs(members) do
    take(member)
  end
  local record = ledger.call("HGET", outbox, token)
  if record then
    tokens[#tokens + 1] = token
    pushes[2 * #tokens - 1], pushes[2 * #tokens] = later, token
    reply[2 * #tokens], reply[2 * #tokens + 1] = token, record
    bytes = bytes + #record
  else
    ledger.call("ZREM", dues, token)
  end
end

for _, token in ipairs(ledger.call("ZRANGEBYSCORE", dues, "-inf", ledger.whole(ledger.now), "LIMIT", 0, most)) do
  take(token)
end

if tokens[1] then
  -- A claimed send can't be cancelled. This write comes first because a full Redis allows it, and then the next.
  ledger.call("ZREM", ledger.prefix .. "outbox:delayed", unpack(tokens))
  ledger.call("ZADD", dues, unpack(pushes))
end

local first = ledger.call("ZRANGE", dues, 0, 0, "WITHSCORES")
if first[2] then
  reply[1] = math.max(0, tonumber(first[2]) - ledger.now)
end
return reply
