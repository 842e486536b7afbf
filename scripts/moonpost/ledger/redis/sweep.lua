-- Frees what has had its time: slices of done marks, and `success` records.
-- ARGV: milliseconds to keep `success` records. Returns: 1 if there may be more.
local ledger = ...
local prefix = ledger.prefix
local MOST = 100

local slices = redis.call("ZRANGEBYSCORE", prefix .. "slices", "-inf", ledger.whole(ledger.now - 1), "LIMIT", 0, MOST)
for _, name in ipairs(slices) do
  local consumer, slice = string.match(name, "^(.*):(%d+)$")
  redis.call("UNLINK", prefix .. "done:" .. name)
  redis.call("ZREM", prefix .. "slices:" .. consumer, slice)
  redis.call("ZREM", prefix .. "slices", name)
end

local oldest = ledger.whole(math.max(0, ledger.now - tonumber(ARGV[1])) * 1000)
local keys = redis.call("ZRANGEBYSCORE", prefix .. "failures:success", "-inf", oldest, "LIMIT", 0, MOST)
for _, key in ipairs(keys) do
  if redis.call("ZSCORE", prefix .. "failures:owed", key) then
    ledger.set_status(key, "success") -- Its hook has yet to run, so its time starts again.
  else
    ledger.remove(key)
  end
end
return (#slices == MOST or #keys == MOST) and 1 or 0
