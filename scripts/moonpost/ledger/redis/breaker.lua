-- Feeds the outcomes of attempts to a consumer's circuit breaker.
-- ARGV: consumer, failures in a row that open it, cooldown ms, then one letter for each attempt: "s"uccess,
--       "f"ailure or "n"either, in capitals for a probe.
-- Returns: ms for which it stays open, or -1 if it is closed.
local ledger = ...
local limits = ledger.prefix .. "limits:" .. ARGV[1]

local stored = ledger.call("HMGET", limits, "open", "failures")
local open, failures = tonumber(stored[1]), tonumber(stored[2]) or 0
for letter in string.gmatch(ARGV[4], ".") do
  if letter == "S" or (letter == "s" and not open) then
    open, failures = nil, 0
  elseif letter == "f" and not open then
    failures = failures + 1
  end
  if letter == "F" or (not open and failures >= tonumber(ARGV[2])) then
    open = ledger.now + tonumber(ARGV[3])
  end
  if letter == string.upper(letter) then
    ledger.call("HDEL", limits, "probe")
  end
end

ledger.call("HSET", limits, "failures", ledger.whole(failures), "open", open and ledger.whole(open) or "")
return open and math.max(0, open - ledger.now) or -1
