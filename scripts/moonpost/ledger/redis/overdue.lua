-- Finds, and then judges, messages that the ledger has expected back for too long. roles/scanner/overdue.lua says when.
-- The owner is a consumer; or "@publish" or "@check", for replays of sends. Times are Unix milliseconds.
--
-- ARGV: "find", owner, overdue before, free before, the cursors of two scans ("" once ended).
--   Returns: the next cursors, then the digests for which "judge" would do something.
-- ARGV: "judge", owner, overdue before, free before, digests.
--   Returns: verdict, id and last error for each that changed. The verdicts:
--   lost (marked, so that it is reported once); replay (its record is `failed` again); freed (all about it is deleted).
local ledger = ...
local call, prefix, owner = ledger.call, ledger.prefix, ARGV[2]
local overdue_before, free_before, of_sends = tonumber(ARGV[3]), tonumber(ARGV[4]), string.sub(ARGV[2], 1, 1) == "@"
local claims, lost = prefix .. "claims:" .. owner, prefix .. "lost:" .. owner
local STRETCH = 200

---Also takes the mark off a message that has come back after all.
---@param digest string
---@return "lost"|"replay"|"freed"?
local function verdict_on(digest)
  local packed, marked = call("HGET", claims, digest), tonumber(call("HGET", lost, digest))
  local record = call("HMGET", prefix .. "failure:" .. owner .. ":" .. digest, "status", "changed_at", "replay")
  local state = ledger.state(packed)
  local expected, unresolved = math.max(state.lease, state.due), record[1] and record[1] ~= "success"
  if marked and (not packed or unresolved or expected > marked) then
    marked = nil
    call("HDEL", lost, digest)
  end
  if state.phase and state.phase ~= "F" then
    return nil -- The ledger has the message itself.
  elseif record[1] == "replaying" then
    local overdue = math.max(expected, tonumber(record[2]) or 0) < overdue_before
    return overdue and call("HEXISTS", prefix .. "outbox", record[3] or "") == 0 and "replay" or nil
  elseif unresolved or not packed then
    return nil -- A failed message keeps its steps until it is replayed or discarded.
  elseif marked or not state.history then
    -- A bare lease is no sign of a loss: a message without an id comes back under a new one when its worker dies.
    return (marked or expected) < free_before and "freed" or nil
  end
  return expected < overdue_before and "lost" or nil
end

---@param digest string
---@return string verdict
---@return string id
---@return string error
local function judge(digest)
  local key, verdict = owner .. ":" .. digest, verdict_on(digest)
  local record, notes = prefix .. "failure:" .. key, prefix .. "notes:" .. key
  if verdict == "replay" then
    local old = call("HMGET", record, "id", "error", "consumer", "route", "stage")
    local reason, before =
      "its replay never came back", string.gsub(old[2], "^its replay never came back; before: ", "")
    local cause = (of_sends and old[4] or old[3]) .. "\n" .. old[5] .. "\n" .. reason
    ledger.store(key, "failed", cause, old[1], "error", reason .. "; before: " .. before)
    return verdict, old[1], before
  end
  local attempts = ledger.state(call("HGET", claims, digest)).attempts
  local known = call("HMGET", notes, "id", "error:" .. ledger.whole(math.min(attempts, 20)))
  if verdict == "lost" then
    call("HSET", lost, digest, ledger.whole(ledger.now))
    ledger.count("lost:" .. owner, 1)
  elseif verdict == "freed" then
    call("HDEL", claims, digest)
    call("HDEL", lost, digest)
    ledger.drop_notes(owner, { digest })
  end
  return verdict or "", string.sub(known[1] or "", 2), string.match(known[2] or "", "^%d+ %d+ %d+ (.*)$") or ""
end

local reply = {}
if ARGV[1] == "judge" then
  for at = 5, #ARGV do
    local last, verdict, id, reason = #reply, judge(ARGV[at])
    if verdict ~= "" then
      reply[last + 1], reply[last + 2], reply[last + 3] = verdict, id, reason
    end
  end
  return reply
end

reply = { "", "" }
for index, name in ipairs(of_sends and { prefix .. "failures:replaying" } or { claims, lost }) do
  if ARGV[4 + index] ~= "" then
    local page = call(of_sends and "ZSCAN" or "HSCAN", name, ARGV[4 + index], "COUNT", STRETCH)
    reply[index] = page[1] ~= "0" and page[1] or ""
    for at = 1, #page[2], 2 do
      local member = page[2][at]
      local digest = string.sub(member, -14)
      local kept = name == claims and string.find(page[2][at + 1], "^[ %d]+[OTER]", ledger.FRESH + 1)
      if not kept and (not of_sends or member == owner .. ":" .. digest) and verdict_on(digest) and name ~= lost then
        reply[#reply + 1] = digest
      end
    end
  end
end
return reply
