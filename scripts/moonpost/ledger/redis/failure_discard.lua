-- Deletes a failure record, and with it the message's round, attempts and steps.
-- If it is `replaying` those stay, with that round closed: the copy that is on its way then fails without running.
-- ARGV: key, the round that the caller saw, 1 if that copy has ended under another identity,
--       the version that the caller saw, if that matters.
-- Returns: 1, or 0 if the record has changed meanwhile.
local ledger = ...
local key, digest = ARGV[1], string.sub(ARGV[1], -14)

local old = ledger.call(
  "HMGET",
  ledger.prefix .. "failure:" .. key,
  "status",
  "round",
  "stage",
  "consumer",
  "changed_at",
  "replaced_at"
)
if not old[1] then
  return 1
elseif old[2] ~= ARGV[2] or (ARGV[4] and ARGV[4] ~= table.concat({ old[1], old[2], old[5], old[6] or 0 }, "-")) then
  return 0
end

ledger.remove(key)
if old[3] == "consume" and old[1] == "replaying" and ARGV[3] ~= "1" then
  local state, earlier = ledger.state(false), ledger.state_of(old[4], digest)
  state.phase, state.wait = earlier.phase and "F", earlier.wait -- A workflow keeps its journal, as it does its steps.
  state.round, state.final, state.due = tonumber(old[2]), 1, ledger.now
  ledger.save_state(old[4], digest, state)
  local note = string.format("%d 0 %d it was discarded while its replay was on its way", state.round, ledger.now)
  ledger.call("HSET", ledger.prefix .. "notes:" .. key, "error:0", note)
elseif old[3] == "consume" and old[1] ~= "success" then
  ledger.call("HDEL", ledger.prefix .. "claims:" .. old[4], digest)
  ledger.drop_notes(old[4], { digest })
end
return 1
