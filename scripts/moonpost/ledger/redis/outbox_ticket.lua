-- Gives a debounced send its place among those of its key before it is staged. It reaches outbox_debounce.lua only
-- after its commit, or after its worker's death, and the workers' clocks cannot say which of two sends was the later.
-- ARGV: the burst's name.
-- Returns: the ticket. It follows Redis's clock, so that it keeps growing when the burst has been forgotten.
local ledger = ...
local call, burst = ledger.call, ledger.prefix .. "debounce:" .. ARGV[1]
local REMEMBER = 3600000

local ticket = ledger.whole(math.max((tonumber(call("HGET", burst, "issued")) or 0) + 1, ledger.now * 1000))
call("HSET", burst, "issued", ticket)
call("PEXPIRE", burst, REMEMBER, "NX")
call("PEXPIRE", burst, REMEMBER, "GT")
return ticket
