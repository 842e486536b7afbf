-- Says how many messages a consumer may start now, under its breaker and its rate limit.
-- ARGV: consumer, wanted, rate limit (0 for none), its window ms, ms that a probe may take (0 for no breaker).
-- Returns: how many, "breaker", "probe", "rate" or "", and ms until it is worth asking again.
local ledger = ...
local limits, log = ledger.prefix .. "limits:" .. ARGV[1], ledger.prefix .. "starts:" .. ARGV[1]
local wanted, limit, window, now = ARGV[2] + 0, ARGV[3] + 0, ARGV[4] + 0, ledger.now

local stored = ledger.call("HMGET", limits, "open", "probe", "used")
local open = ARGV[5] ~= "0" and tonumber(stored[1])
if open then
  if open > now then
    return { 0, "breaker", open - now }
  elseif (tonumber(stored[2]) or 0) > now then
    return { 0, "breaker", 250 }
  end
  wanted = 1
end

if limit > 0 then
  -- The log holds each grant of the last window, so no stretch of that length ever sees more than the limit.
  local used, oldest = ledger.call("EXISTS", log) == 1 and tonumber(stored[3]) or 0, now
  for _ = 1, 500 do
    local at, count = string.match(ledger.call("LINDEX", log, 0) or "", "^(%d+) (%d+)$")
    oldest = tonumber(at) or now
    if not at or oldest + window > now then
      break
    end
    ledger.call("LPOP", log)
    used = used - tonumber(count)
  end
  wanted = math.max(0, math.min(wanted, limit - used))
  ledger.call("HSET", limits, "used", ledger.whole(used + wanted))
  if wanted == 0 then
    return { 0, "rate", math.max(1, math.min(window, oldest + window - now)) }
  end
  ledger.call("RPUSH", log, string.format("%d %d", now, wanted))
  ledger.call("PEXPIRE", log, ARGV[4])
end

if open then
  ledger.call("HSET", limits, "probe", ledger.due(ARGV[5]))
end
return { wanted, open and "probe" or "", 0 }
