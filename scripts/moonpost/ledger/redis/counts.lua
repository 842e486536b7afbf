-- Reads a partition's sizes and totals.
-- Returns: outbox records, delayed ones, records that are failed, replaying and success, the totals,
--          and the start of the record that is due first unless it is a delayed one.
local ledger = ...
local prefix = ledger.prefix

local head = ""
for _, token in ipairs(redis.call("ZRANGE", prefix .. "outbox:due", 0, 0)) do
  head = #token <= 16 and string.sub(redis.call("HGET", prefix .. "outbox", token) or "", 1, 8) or ""
end
return {
  ledger.outbox_size(),
  redis.call("ZCARD", prefix .. "outbox:delayed"),
  redis.call("ZCARD", prefix .. "failures:failed"),
  redis.call("ZCARD", prefix .. "failures:replaying"),
  redis.call("ZCARD", prefix .. "failures:success"),
  redis.call("HGETALL", prefix .. "totals"),
  head,
}
