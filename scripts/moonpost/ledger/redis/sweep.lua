-- Frees what has had its time: slices of done marks, `success` records, and the index of retries that have fallen due.
-- ARGV: milliseconds to keep `success` records. Returns: 1 if there may be more.
local ledger = ...
local prefix = ledger.prefix
local MOST = 100

local slices = ledger.call("ZRANGEBYSCORE", prefix .. "slices", "-inf", ledger.whole(ledger.now - 1), "LIMIT", 0, MOST)
for _, name in ipairs(slices) do
  local consumer, slice = string.match(name, "^(.*):(%d+)$")
  ledger.call("UNLINK", prefix .. "done:" .. name)
  ledger.call("ZREM", prefix .. "slices:" .. consumer, slice)
  ledger.call("ZREM", prefix .. "slices", name)
end

local oldest = ledger.whole(math.max(0, ledger.now - tonumber(ARGV[1])) * 1000)
local keys = ledger.call("ZRANGEBYSCORE", prefix .. "failures:success", "-inf", oldest, "LIMIT", 0, MOST)
for _, key in ipairs(keys) do
  if ledger.call("ZSCORE", prefix .. "failures:owed", key) then
    ledger.set_status(key, "success") -- Its hook has yet to run, so its time starts again.
  else
    ledger.remove(key)
  end
end

local parked =
  ledger.call("ZRANGEBYSCORE", prefix .. "outbox:parked", "-inf", ledger.whole(ledger.now), "LIMIT", 0, MOST)
for _, name in ipairs(parked) do
  ledger.call("ZREM", prefix .. "outbox:parked:" .. string.sub(name, 17), string.sub(name, 1, 16))
  ledger.call("ZREM", prefix .. "outbox:parked", name)
end

-- A worker of 0.1.0 resolves and discards records without knowing this index, so one entry is checked each time.
local resent = ledger.call("ZCARD", prefix .. "failures:resent")
if resent > 0 then
  local place = math.floor(ledger.now / 1000) % resent
  local key = ledger.call("ZRANGE", prefix .. "failures:resent", place, place)[1]
  if (ledger.call("HGET", prefix .. "failure:" .. key, "status") or "success") == "success" then
    ledger.call("ZREM", prefix .. "failures:resent", key)
  end
end
return (#slices == MOST or #keys == MOST or #parked == MOST) and 1 or 0
