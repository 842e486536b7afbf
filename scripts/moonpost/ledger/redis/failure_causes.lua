-- Reads one stretch of the causes that have records of status `failed`.
-- ARGV: cursor. Returns: the next cursor, then cause, count, first score, last score for each.
local ledger = ...

local page = ledger.call("SSCAN", ledger.prefix .. "causes", ARGV[1], "COUNT", 200)
local reply = { page[1] }
for _, cause in ipairs(page[2]) do
  local index, last = ledger.prefix .. "cause:" .. cause, #reply
  reply[last + 1], reply[last + 2] = cause, ledger.call("ZCARD", index)
  reply[last + 3] = ledger.call("ZRANGE", index, 0, 0, "WITHSCORES")[2] or "0"
  reply[last + 4] = ledger.call("ZRANGE", index, -1, -1, "WITHSCORES")[2] or "0"
end
return reply
