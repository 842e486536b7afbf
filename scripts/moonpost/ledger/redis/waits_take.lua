-- Takes the workflows that need a worker, by pushing their due time on. One whose worker dies is thus taken again.
-- ARGV: consumer, most messages, most bytes, milliseconds to push.
-- Returns: ms until the next is due, ms until the first deadline of a wait for an event (each -1 for none), then for each:
--          digest, 1 if it is to run or 0 if its wait is to be opened, and its record.
local ledger = ...
local call, consumer, now = ledger.call, ARGV[1], ledger.now
local records = ledger.prefix .. "waiting:" .. consumer
local due, room, later = records .. ":due", ARGV[3] + 0, ledger.due(ARGV[4])

---@type any[], string[]
local reply, digests = { -1, -1 }, call("ZRANGEBYSCORE", due, "-inf", ledger.whole(now), "LIMIT", 0, ARGV[2])
if digests[1] then
  -- A full Redis refuses only a script's first write, and never a deletion. Workflows must be able to end then.
  call("UNLINK", ledger.prefix)
end
local states, pushed = digests[1] and call("HMGET", ledger.prefix .. "claims:" .. consumer, unpack(digests)), {}
for place, digest in ipairs(digests) do
  local state = ledger.state(states[place])
  local at = state.phase == "O" and now or math.max(state.lease, state.due)
  if not state.phase or state.phase == "E" or state.phase == "F" then
    call("ZREM", due, digest)
  elseif at > now then
    call("ZADD", due, ledger.whole(at), digest)
  elseif room > 0 then
    if state.phase == "T" then
      ledger.answer(consumer, digest, state, "t")
    end
    local record, last = call("HGET", records, digest) or "", #reply
    pushed[#pushed + 1], pushed[#pushed + 2] = later, digest
    reply[last + 1], reply[last + 2], reply[last + 3] = digest, state.phase == "R" and 1 or 0, record
    room = room - #record
  end
end
if pushed[1] then
  call("ZADD", due, unpack(pushed))
end
reply[1], reply[2] = ledger.until_first(due), ledger.until_first(records .. ":deadlines")
return reply
