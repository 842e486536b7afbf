-- Starts a failure's next round: marks it `replaying` and puts its message in the outbox.
-- ARGV: key, the round that the caller saw, token, record, due, uncertain step, "happened" or "rerun",
--       the version that the caller saw, why it is to be undone or "", and a notice with a corrected body if there is one.
-- Returns: 1, or 0 if the record has changed meanwhile.
local ledger = ...
local key, token, step = ARGV[1], ARGV[3], ARGV[6]
local record = ledger.prefix .. "failure:" .. key

local old = ledger.call("HMGET", record, "status", "round", "replay", "replaced_at")
if old[3] == token then
  return 1
elseif not old[1] or old[1] == "success" or old[2] ~= ARGV[2] then
  return 0
elseif (old[4] or "0") ~= string.match(ARGV[8], "%d+$") then
  return 0 -- Another body has come.
end

ledger.put(3, 1)
ledger.call("HSET", record, "round", ledger.whole(tonumber(old[2]) + 1), "replay", token, "uncertain", "")
ledger.set_status(key, "replaying")
if ARGV[9] ~= "" then
  ledger.call("HSETNX", ledger.prefix .. "notes:" .. key, "undo", "=" .. ARGV[9])
end
if ARGV[10] then
  ledger.call("HSETNX", record, "original", ledger.call("HGET", record, "notice"))
  ledger.call("HSET", record, "replacement", ARGV[10], "replaced_at", ledger.whole(ledger.now))
end
if step ~= "" then
  local notes = ledger.prefix .. "notes:" .. key
  ledger.call("HDEL", notes, "started:" .. step)
  if ARGV[7] == "happened" then
    ledger.call("HSETNX", notes, "step:" .. step, "null")
  end
end
return 1
