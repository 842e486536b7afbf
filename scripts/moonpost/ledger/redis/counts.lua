-- Reads a partition's sizes and totals.
-- Returns: outbox records, delayed ones, records that are failed, replaying and success, the totals,
--          the start of the record that is due first unless it is a delayed one, its due time, the time now, retries
--          that wait in the outbox, and unresolved failures that were sent again.
--          The totals also have each consumer's retries that wait in the outbox, and its messages that are lost.
--          Last comes the error with which Redis would refuse a write now, if any.
local ledger = ...
local prefix = ledger.prefix

local first = ledger.call("ZRANGE", prefix .. "outbox:due", 0, 0, "WITHSCORES")
local head = first[1] and #first[1] <= 16 and string.sub(ledger.call("HGET", prefix .. "outbox", first[1]) or "", 1, 8)
  or ""
local totals, seen = ledger.call("HGETALL", prefix .. "totals"), {}
for at = 1, #totals, 2 do
  local consumer = string.match(totals[at], "^retried:(.+)$")
    or string.match(totals[at], "^lost:(.+)$")
    or string.match(totals[at], "^deferrals:(.+)$")
  if consumer and not seen[consumer] then
    local last = #totals
    totals[last + 1], totals[last + 2] = "parked:" .. consumer, ledger.parked("outbox:parked:" .. consumer)
    totals[last + 3], totals[last + 4] = "missing:" .. consumer, ledger.call("HLEN", prefix .. "lost:" .. consumer)
    seen[consumer] = true
  end
end
-- This key never exists, so nothing is written.
local probe = redis.pcall("SET", prefix, "", "XX")
return {
  ledger.outbox_size(),
  ledger.call("ZCARD", prefix .. "outbox:delayed"),
  ledger.call("ZCARD", prefix .. "failures:failed"),
  ledger.call("ZCARD", prefix .. "failures:replaying"),
  ledger.call("ZCARD", prefix .. "failures:success"),
  totals,
  head,
  first[2] or "",
  ledger.now,
  ledger.parked "outbox:parked",
  ledger.call("ZCARD", prefix .. "failures:resent"),
  type(probe) == "table" and probe.err or "",
}
