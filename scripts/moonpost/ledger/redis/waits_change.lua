-- Moves waits on. An action is for one wait, which its token names, and does nothing once that wait has ended.
-- ARGV: for each: action, consumer, digest, token, value. The actions:
--   probe    only tells whether it has ended
--   read     returns the head of its record
--   listen   it has asked for the events that the value names, and none was there. Returns ms until its deadline, plus one.
--   time     its gather's items are all sent. Returns the same.
--   answer   ends it with the value. The first answer stands.
--   drop     deletes its message, for a consumer that no worker runs
--   fail     not for a wait: its message has failed for good in the round that the value names, and a notice has it
-- Returns: for each, 0 if it did nothing; else 1, or what the action says.
local ledger = ...
local call, prefix = ledger.call, ledger.prefix

---@param at integer Where it begins in ARGV.
---@return any
local function change(at)
  local action, consumer, digest, value = ARGV[at], ARGV[at + 1], ARGV[at + 2], ARGV[at + 4]
  local state, records = ledger.state_of(consumer, digest), prefix .. "waiting:" .. consumer
  if action == "fail" and state.phase == "R" and state.round == tonumber(value) then
    state.phase = "F"
    call("ZREM", records .. ":due", digest)
    ledger.save_state(consumer, digest, state)
  elseif action == "fail" or not state.waiting or state.wait ~= ARGV[at + 3] then
    return 0
  elseif action == "read" then
    return ledger.workflow_head(consumer, digest)
  elseif action == "answer" then
    ledger.answer(consumer, digest, state, value)
  elseif action == "drop" then
    call("HDEL", prefix .. "claims:" .. consumer, digest)
    ledger.uncount(consumer, state)
    ledger.drop_notes(consumer, { digest })
  elseif action ~= "probe" then
    state.phase = action == "listen" and "E" or "T"
    if action == "listen" then
      ledger.add(records .. ":events", value, state.events == "" and 1 or 0, true)
      state.events = value
      ledger.write("ZREM", records .. ":due", digest)
    end
    ledger.write("ZADD", records .. (action == "listen" and ":deadlines" or ":due"), ledger.whole(state.due), digest)
    ledger.save_state(consumer, digest, state)
    return math.max(0, state.due - ledger.now) + 1
  end
  return 1
end

local reply = {}
for at = 1, #ARGV, 5 do
  reply[#reply + 1] = change(at)
end
return reply
