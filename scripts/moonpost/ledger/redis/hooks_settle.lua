-- Records how calls of `on_failed` and `on_recovered` ended.
-- ARGV: for each: key, the hook's number, how often it has now failed (0 if it succeeded), ms until the next try,
--       the due time that its claim gave it. With another one it has been claimed anew, or is a later record of that key.
local ledger = ...
local owed = ledger.prefix .. "failures:owed"

for at = 1, #ARGV, 5 do
  local key, number = ARGV[at], tonumber(ARGV[at + 1])
  local record = ledger.prefix .. "failure:" .. key
  local hooks = ledger.call("HGET", record, "owed")
  if not hooks then
    ledger.call("ZREM", owed, key)
  elseif tonumber(ledger.call("ZSCORE", owed, key)) == tonumber(ARGV[at + 4]) then
    local paid = math.min(#hooks, ARGV[at + 2] == "0" and number or number - 1)
    ledger.call("HSET", record, "paid", ledger.whole(paid), "hook_failures", ARGV[at + 2])
    if paid < #hooks then
      ledger.call("ZADD", owed, ledger.due(ARGV[at + 3]), key)
    else
      ledger.call("ZREM", owed, key)
    end
  end
end
return 1
