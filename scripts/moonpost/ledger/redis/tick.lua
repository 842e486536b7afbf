-- Gives a timer's tick to one worker. The ticks of a paused timer pass, and nobody gets them.
-- ARGV: timer; the time of its last tick as the caller saw it, empty only to look, or "asked" for the run that an
--       operator has asked for; token.
-- Returns: 1 if the tick is the caller's, the time of the last tick, and now; times are Unix milliseconds.
local ledger = ...
local timers, name, now = ledger.prefix .. "timers", ARGV[1], ledger.whole(ledger.now)

local last, token = string.match(ledger.call("HGET", timers, name) or "", "^(%d+) (.*)$")
if not last or last == ARGV[2] then
  token = last and ledger.call("SISMEMBER", timers .. ":paused", name) == 0 and ARGV[3] or ""
  last = now
  ledger.call("HSET", timers, name, last .. " " .. token)
end
if ARGV[2] == "asked" then
  if ledger.call("SREM", timers .. ":asked", name) == 1 then
    ledger.call("HSET", timers .. ":taken", name, ARGV[3])
  end
  token = ledger.call("HGET", timers .. ":taken", name)
end
return { (token ~= "" and token == ARGV[3]) and 1 or 0, tonumber(last), ledger.now }
