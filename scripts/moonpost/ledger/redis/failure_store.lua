-- Stores failure notices, one record per message and consumer or route.
-- ARGV: for each: key, cause, id, the notice's `resend` mark, 1 if it has a body, consumer, route, routing key, stage,
--       round, error, uncertain step, expected receipts, the notice itself.
-- Returns: for each: "failed", "success", "resent", "replaced" or "ignored", which roles/failed.lua explains.
local ledger = ...
local call, prefix = ledger.call, ledger.prefix
local FIELDS = { "consumer", "route", "routing_key", "stage", "round", "error", "uncertain", "expect", "notice" }

---@param parcel string|false
---@return string? body What follows the format's byte and two strings with their lengths; see message/parcel.lua.
local function body_of(parcel)
  local at = 2
  for _ = 1, 2 do
    local a, b, c, d = string.byte(parcel or "", at, at + 3)
    if not d then
      return nil
    end
    at = at + 4 + ((a * 256 + b) * 256 + c) * 256 + d
  end
  return string.sub(parcel or "", at)
end

---Takes a notice that changes no status, for a record that is unresolved.
---@param at integer Where it begins in ARGV.
---@return "resent"|"replaced"|"ignored"
local function take_resend(at)
  local record, mark, parcel = prefix .. "failure:" .. ARGV[at], ARGV[at + 3], ARGV[at + 13]
  local body, new = body_of(parcel), ARGV[at + 4] == "1"
  for _, field in ipairs { "notice", "original", "replacement" } do
    new = new and body ~= body_of(call("HGET", record, field))
  end
  if not new and (mark == "" or mark == call("HGET", record, "resend")) then
    return "ignored"
  end
  call("HSET", record, "resend", mark)
  call("HINCRBY", record, "resends", 1)
  call("ZADD", prefix .. "failures:resent", 0, ARGV[at])
  ledger.count("resent:" .. ARGV[at + 5], ARGV[at + 5] ~= "" and 1 or 0)
  if new then
    call("HSET", record, "replacement", parcel, "replaced_at", ledger.whole(ledger.now))
  end
  return new and "replaced" or "resent"
end

---@param at integer
---@param status string
---@param old_status string|false
local function write(at, status, old_status)
  local key, consumer, fields = ARGV[at], ARGV[at + 5], {}
  local record, digest = prefix .. "failure:" .. key, string.sub(key, -14)
  for index, name in ipairs(FIELDS) do
    fields[2 * index - 1], fields[2 * index] = name, ARGV[at + 4 + index]
  end
  if old_status == "success" then
    call("HDEL", record, "original", "replacement", "replaced_at", "resends", "resend")
  elseif call("HEXISTS", record, "replacement") == 1 then
    call("HSETNX", record, "original", call("HGET", record, "notice"))
  end
  ledger.store(key, status, ARGV[at + 1], ARGV[at + 2], unpack(fields))
  if status == "failed" and ARGV[at + 8] == "consume" then
    local state = ledger.state_of(consumer, digest)
    if not state.history then
      -- A state with a history is what makes a later commit look for this record.
      ledger.save_state(consumer, digest, state)
    elseif not old_status and state.round > tonumber(ARGV[at + 9]) then
      -- A discard has closed a later round, and a replay must start beyond that.
      call("HSET", record, "round", ledger.whole(state.round))
    end
  end
end

---@param consumer string
---@param digest string
---@param round number?
---@return boolean moved_on A replay from that round has got as far as a wait.
local function has_moved_on(consumer, digest, round)
  local state = ledger.state_of(consumer, digest)
  return state.phase ~= nil and state.round > round
end

local reply = {}
for at = 1, #ARGV, 5 + #FIELDS do
  local key, consumer, stage, round = ARGV[at], ARGV[at + 5], ARGV[at + 8], tonumber(ARGV[at + 9])
  local digest = string.sub(key, -14)
  local old = call("HMGET", prefix .. "failure:" .. key, "status", "round")
  local settled = (stage == "consume" and ledger.done(consumer, { digest })[1])
    or (stage == "check" and ledger.receipted(digest, ARGV[at + 12]))

  -- A `success` record whose message is not done is from an earlier life of the same id, and gives way.
  local outcome
  if settled then
    outcome = old[1] and "ignored" or "success"
    ledger.resolve(key)
  elseif (not old[1] or old[1] == "success") and stage == "consume" and has_moved_on(consumer, digest, round) then
    outcome = "ignored"
  elseif not old[1] or old[1] == "success" or round > tonumber(old[2]) then
    outcome = "failed"
  elseif round == tonumber(old[2]) and old[1] == "replaying" then
    outcome = "failed"
  else
    outcome = round == 0 and take_resend(at) or "ignored"
  end
  if outcome == "failed" or outcome == "success" then
    write(at, outcome, old[1])
  end
  reply[#reply + 1] = outcome
end
return reply
