-- Reads one stretch of the outbox in the order of its due times, for the delayed sends in it.
-- ARGV: the due time and token to go on after, most sends, most bytes.
-- Returns: the due time and token that it came to (empty at the end), then due time, token and record for each send.
local ledger = ...
local dues, STRETCH = ledger.prefix .. "outbox:due", 500

-- Lua's `<` follows the server's locale, and a sorted set's order does not.
local function after(a, b)
  for index = 1, #a do
    local mine, other = string.byte(a, index), string.byte(b, index) or -1
    if mine ~= other then
      return mine > other
    end
  end
  return false
end

-- The cursor's own record may be gone, so its place among those of the same due time is searched for.
local low, high = ledger.call("ZCOUNT", dues, "-inf", "(" .. ARGV[1]), ledger.call("ZCOUNT", dues, "-inf", ARGV[1])
while low < high do
  local middle = math.floor((low + high) / 2)
  if after(ledger.call("ZRANGE", dues, middle, middle)[1], ARGV[2]) then
    high = middle
  else
    low = middle + 1
  end
end

local reply, room = { "", "" }, tonumber(ARGV[4])
local stretch = ledger.call("ZRANGE", dues, low, low + STRETCH - 1, "WITHSCORES")
for at = 1, #stretch, 2 do
  local token, due, last = stretch[at], stretch[at + 1], #reply
  local waits = #token > 16 and ledger.call("ZSCORE", ledger.prefix .. "outbox:delayed", token)
  local record = waits and ledger.call("HGET", ledger.prefix .. "outbox", token)
  if record then
    reply[last + 1], reply[last + 2], reply[last + 3], room = due, token, record, room - #record
  end
  if room <= 0 or #reply >= 2 + 3 * tonumber(ARGV[3]) or at == 2 * STRETCH - 1 then
    reply[1], reply[2] = due, token
    break
  end
end
return reply
