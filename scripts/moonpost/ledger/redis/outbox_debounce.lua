-- Puts a delayed send in the outbox in place of the one of the same burst that still waits.
-- ARGV: the burst's name, this call's token, 1 if it was staged, its ticket (outbox_ticket.lua) or 0 for a new one,
--       wait ms, most ms after the burst's first send, the outbox's limit (0 for none), token, record.
-- Returns: 1, or 0 if the outbox is full.
local ledger = ...
local call, prefix = ledger.call, ledger.prefix
local burst, token = prefix .. "debounce:" .. ARGV[1], ARGV[8]
local REMEMBER = 3600000

-- A call's token is its process's ten bytes and a count, so the highest count tells a call that is repeated or overtaken.
local process, count = "from " .. string.sub(ARGV[2], 1, 10), ledger.number(ARGV[2], 11, 6)
local state = call("HMGET", burst, process, "token", "first", "ticket", "issued")
local ticket, last_count, issued = ARGV[4] + 0, tonumber(state[1]) or -1, tonumber(state[5]) or 0
if ticket == 0 and count > last_count then
  ticket, last_count = math.max(issued + 1, ledger.now * 1000), count
elseif ticket <= (tonumber(state[4]) or 0) then
  return 1
end

local waits = state[2] and call("ZSCORE", prefix .. "outbox:delayed", state[2])
if not waits and ARGV[7] ~= "0" and ledger.outbox_size() >= tonumber(ARGV[7]) then
  return 0
end
local first = waits and tonumber(state[3]) or ledger.now
local due = ledger.whole(math.min(ledger.now + ARGV[5], first + ARGV[6]))
call("HSET", burst, process, ledger.whole(last_count), "token", token, "first", ledger.whole(first))
call("HSET", burst, "ticket", ledger.whole(ticket), "issued", ledger.whole(math.max(issued, ticket)))
call("PEXPIREAT", burst, ledger.whole(due + REMEMBER))
if waits then
  call("ZREM", prefix .. "outbox:delayed", state[2])
  ledger.delete { state[2] }
elseif ARGV[3] ~= "1" then
  ledger.count("sent", 1)
end
call("HSET", prefix .. "outbox", token, ARGV[9])
call("ZADD", prefix .. "outbox:due", due, token)
call("ZADD", prefix .. "outbox:delayed", 0, token)
return 1
