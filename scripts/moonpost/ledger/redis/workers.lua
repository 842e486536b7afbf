-- Reads the reports of the live workers.
local ledger = ...

local ids =
  ledger.call("ZRANGEBYSCORE", ledger.prefix .. "workers:until", ledger.whole(ledger.now), "+inf", "LIMIT", 0, 2000)
return ids[1] and ledger.call("HMGET", ledger.prefix .. "workers", unpack(ids)) or {}
