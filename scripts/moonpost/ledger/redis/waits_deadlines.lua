-- Reads which waits for an event have reached their deadline.
-- ARGV: consumer, a time in Unix milliseconds, most messages.
-- Returns: the time now, ms until the first deadline (-1 for none), then digest and token of each that was due by then.
local ledger = ...
local deadlines = ledger.prefix .. "waiting:" .. ARGV[1] .. ":deadlines"

local reply = { ledger.now, -1 }
for _, digest in ipairs(ledger.call("ZRANGEBYSCORE", deadlines, "-inf", ARGV[2], "LIMIT", 0, ARGV[3])) do
  local state, last = ledger.state_of(ARGV[1], digest), #reply
  if state.phase == "E" then
    reply[last + 1], reply[last + 2] = digest, state.wait
  else
    ledger.call("ZREM", deadlines, digest)
  end
end
reply[2] = ledger.until_first(deadlines)
return reply
