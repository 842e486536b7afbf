-- Gives a timer's tick to one worker.
-- ARGV: timer, the time of its last run as the caller saw it (empty only to look), token.
-- Returns: 1 if the tick is the caller's, the time of the last run, and now; times are Unix milliseconds.
local ledger = ...
local timers, name, now = ledger.prefix .. "timers", ARGV[1], ledger.whole(ledger.now)

local last, token = string.match(redis.call("HGET", timers, name) or "", "^(%d+) (.*)$")
if not last or last == ARGV[2] then
  token = last and ARGV[3] or ""
  last = now
  redis.call("HSET", timers, name, last .. " " .. token)
end
return { (token ~= "" and token == ARGV[3]) and 1 or 0, tonumber(last), ledger.now }
