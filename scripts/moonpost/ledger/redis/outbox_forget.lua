-- Deletes outbox records whose messages the broker has confirmed.
-- ARGV: tokens.
local ledger = ...

redis.call("HDEL", ledger.prefix .. "outbox", unpack(ARGV))
return redis.call("ZREM", ledger.prefix .. "outbox:due", unpack(ARGV))
