-- What every script of the ledger gets as its argument, with prelude_calls.lua. These files run inside Redis, on its Lua 5.1.
--
-- KEYS[1] is the partition's prefix, and a key that never exists. A cluster that is moving the slot therefore
-- redirects the script before it starts, and it never sees half of the keys.

local ledger = ...
local call, prefix, clock = ledger.call, KEYS[1], redis.call "TIME"
local format, match = string.format, string.match

ledger.prefix, ledger.now = prefix, clock[1] * 1000 + math.floor(clock[2] / 1000)

local NO_TOKEN = "----------------"

-- The length of a claim's state while it is a first lease and nothing more.
ledger.FRESH = 29

---@param value number
---@return string
function ledger.whole(value)
  return format("%d", value)
end

---@param due string Milliseconds from now, or Unix milliseconds from 1e12 up.
---@return string
function ledger.due(due)
  local milliseconds = tonumber(due) or 0
  return milliseconds >= 1e12 and due or ledger.whole(ledger.now + milliseconds)
end

---@param name string
---@param amount number
function ledger.count(name, amount)
  if amount > 0 then
    ledger.add(prefix .. "totals", name, amount)
  end
end

---Adds outbox records from ARGV: token, record, due. The token of a delayed send is longer than 16 bytes.
---@param first integer
---@param count integer
---@return integer added
function ledger.put(first, count)
  if count == 0 then
    return 0
  end
  local records, dues, times = {}, {}, {}
  for index = 1, count do
    local at = first + 3 * (index - 1)
    local token, due = ARGV[at], ARGV[at + 2]
    times[due] = times[due] or ledger.due(due)
    records[2 * index - 1], records[2 * index] = token, ARGV[at + 1]
    dues[2 * index - 1], dues[2 * index] = times[due], token
  end
  local added = call("HSET", prefix .. "outbox", unpack(records))
  call("ZADD", prefix .. "outbox:due", unpack(dues))
  for index = 1, count do
    if #records[2 * index - 1] > 16 then
      call("ZADD", prefix .. "outbox:delayed", 0, records[2 * index - 1])
    end
  end
  return added
end

---@param consumer string
---@param digests string[]
---@return table<integer, true> done By index. A missing key means not done.
function ledger.done(consumer, digests)
  local done = {}
  for _, slice in ipairs(call("ZRANGEBYSCORE", prefix .. "slices:" .. consumer, ledger.whole(ledger.now), "+inf")) do
    local found = call("SMISMEMBER", prefix .. "done:" .. consumer .. ":" .. slice, unpack(digests))
    for index = 1, #found do
      if found[index] == 1 then
        done[index] = true
      end
    end
  end
  return done
end

---A claim's state is a 16-byte token, the lease's end in 13 digits (zero once let go), and its history if any.
---That of a message which has waited ends with its phase, its last wait's token, and the events that it listens for:
---see ledger/workflows.lua.
---@param packed string|false
---@return table
function ledger.state(packed)
  local token, lease, rest = match(packed or NO_TOKEN .. "0", "^(................)(%d*)()")
  local round, attempts, lapses, due, final, phase, wait, events =
    match(packed or "", "^ (%d+) (%d+) (%d+) (%d+) (%d)(%u?)(.?.?.?.?)(.*)$", rest)
  return {
    token = token or NO_TOKEN,
    lease = tonumber(lease or 0) or 0,
    history = round ~= nil,
    round = (round or 0) + 0,
    attempts = (attempts or 0) + 0,
    lapses = (lapses or 0) + 0,
    due = (due or 0) + 0,
    final = (final or 0) + 0,
    phase = phase ~= "" and phase or nil,
    waiting = phase == "O" or phase == "T" or phase == "E",
    wait = wait or "",
    events = events or "",
  }
end

---@param consumer string
---@param digest string
---@return table state
function ledger.state_of(consumer, digest)
  return ledger.state(ledger.get(prefix .. "claims:" .. consumer, digest))
end

---Stores a state with its history, which tells the commit that there may be notes and a failure record.
---@param consumer string
---@param digest string
---@param state table
function ledger.save_state(consumer, digest, state)
  local rest =
    format("%013d %d %d %d %d %d", state.lease, state.round, state.attempts, state.lapses, state.due, state.final)
  local wait = state.phase and state.phase .. state.wait .. state.events or ""
  ledger.write("HSET", prefix .. "claims:" .. consumer, digest, (state.token or NO_TOKEN) .. rest .. wait)
  if state.phase == "R" and state.lease <= ledger.now then -- One that is leased is looked at anyway: see waits_take.lua.
    ledger.write("ZADD", prefix .. "waiting:" .. consumer .. ":due", format("%d", state.due), digest)
  end
end

---@param consumer string
---@param digest string
---@return string head A workflow's record without its body: see message/workflow.lua.
---@return integer size Of the whole record.
function ledger.workflow_head(consumer, digest)
  local record = ledger.get(prefix .. "waiting:" .. consumer, digest) or ""
  local a, b, c, d = string.byte(record, 1, 4)
  return string.sub(record, 1, d and 4 + ((a * 256 + b) * 256 + c) * 256 + d or 0), #record
end

---All that the ledger knows of a message, as ledger/claim_state.lua reads it.
---@param consumer string
---@param digest string
---@param state table
---@param known boolean It has a state.
---@return any[] 1 if done, 1 if known, lease ms left, round, attempts, lapses, ms until its retry or the end of its wait,
---its notes, 1 if it is marked as lost, and a workflow's phase and the head of its record.
function ledger.describe(consumer, digest, state, known)
  local marked = known and state.lease <= ledger.now and tonumber(call("HGET", prefix .. "lost:" .. consumer, digest))
  return {
    not known and ledger.done(consumer, { digest })[1] and 1 or 0,
    known and 1 or 0,
    math.max(0, state.lease - ledger.now),
    state.round,
    state.attempts,
    state.lapses,
    math.max(0, state.due - ledger.now),
    call("HGETALL", prefix .. "notes:" .. consumer .. ":" .. digest),
    marked and marked >= math.max(state.lease, state.due) and 1 or 0,
    state.phase or "",
    state.phase and ledger.workflow_head(consumer, digest) or "",
  }
end

---@param kinds string[] The first words of the keys.
---@param consumer string
---@param digests string[]
---@return string ... The keys of these kinds that belong to these messages.
function ledger.keys_of(kinds, consumer, digests)
  local keys = {}
  for _, kind in ipairs(kinds) do
    local start = prefix .. kind .. ":" .. consumer .. ":"
    for _, digest in ipairs(digests) do
      keys[#keys + 1] = start .. digest
    end
  end
  return unpack(keys)
end

---Deletes the errors, steps and deferrals of some messages, and all that they have as workflows.
---@param consumer string
---@param digests string[]
function ledger.drop_notes(consumer, digests)
  call("UNLINK", ledger.keys_of({ "notes", "items", "gathered" }, consumer, digests))
  call("ZREM", prefix .. "deferred:" .. consumer, unpack(digests))
  if call("HDEL", prefix .. "waiting:" .. consumer, unpack(digests)) > 0 then
    call("ZREM", prefix .. "waiting:" .. consumer .. ":due", unpack(digests))
    call("ZREM", prefix .. "waiting:" .. consumer .. ":deadlines", unpack(digests))
  end
end

---Moves a failure record between the indexes. Scores are unique microseconds, so that a score is a cursor.
---@param key string
---@param status string? Nil takes it out of all of them.
---@param cause? string
function ledger.set_status(key, status, cause)
  local record = prefix .. "failure:" .. key
  local old = call("HMGET", record, "status", "cause")
  if old[1] then
    call("ZREM", prefix .. "failures:" .. old[1], key)
    call("ZREM", prefix .. "cause:" .. old[2], key)
    if call("EXISTS", prefix .. "cause:" .. old[2]) == 0 then
      call("SREM", prefix .. "causes", old[2])
    end
  end
  if not status or status == "success" then
    call("ZREM", prefix .. "failures:resent", key)
  end
  if status then
    local last = tonumber(call("HGET", prefix .. "totals", "score")) or 0
    local score = ledger.whole(math.max(last + 1, clock[1] * 1000000 + clock[2]))
    call("HSET", prefix .. "totals", "score", score)
    call("HSET", record, "status", status, "cause", cause or old[2], "changed_at", ledger.whole(ledger.now))
    call("ZADD", prefix .. "failures:" .. status, score, key)
    if status == "failed" then
      call("ZADD", prefix .. "cause:" .. cause, score, key)
      call("SADD", prefix .. "causes", cause)
    end
  end
end

---Notes that a hook must be called for a record: "f" for `on_failed`, "r" for `on_recovered`.
---@param key string
---@param hook string
function ledger.owe(key, hook)
  local record = prefix .. "failure:" .. key
  call("HSET", record, "owed", (call("HGET", record, "owed") or "") .. hook)
  call("ZADD", prefix .. "failures:owed", "NX", ledger.whole(ledger.now), key)
end

---Writes a failure record anew.
---@param key string
---@param status string
---@param cause string
---@param id string
---@param ... string Further fields and values.
function ledger.store(key, status, cause, id, ...)
  local record, now = prefix .. "failure:" .. key, ledger.whole(ledger.now)
  call("HSET", record, "id", id, "failed_at", now, ...)
  call("HSETNX", record, "first_failed_at", now)
  call("ZADD", prefix .. "failures:ids", 0, id .. "\0" .. key)
  ledger.set_status(key, status, cause)
  if status == "failed" then
    ledger.owe(key, "f")
  end
end

---@param key string
---@return integer bytes Of the messages that a failure record holds.
function ledger.failure_size(key)
  local record = prefix .. "failure:" .. key
  return call("HSTRLEN", record, "notice")
    + call("HSTRLEN", record, "original")
    + call("HSTRLEN", record, "replacement")
end

---Turns a failure record to `success`, if there is an unresolved one.
---@param key string
function ledger.resolve(key)
  local status = call("HGET", prefix .. "failure:" .. key, "status")
  if status and status ~= "success" then
    ledger.set_status(key, "success")
    ledger.owe(key, "r")
  end
end

---@param key string
function ledger.remove(key)
  local record = prefix .. "failure:" .. key
  ledger.set_status(key, nil)
  call("ZREM", prefix .. "failures:ids", (call("HGET", record, "id") or "") .. "\0" .. key)
  call("ZREM", prefix .. "failures:owed", key)
  call("UNLINK", record)
end

---@param digest string
---@param expect string Consumers' names, one to a line.
---@return boolean
function ledger.receipted(digest, expect)
  for name in string.gmatch(expect, "[^\n]+") do
    if call("SISMEMBER", prefix .. "receipts:" .. digest, name) == 0 then
      return false
    end
  end
  return true
end

return ledger
