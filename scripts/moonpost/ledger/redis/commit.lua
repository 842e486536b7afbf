-- Commits finished messages: the done mark, the staged writes and the staged sends, together and once.
-- A workflow's run that has begun a wait commits too, and gets the record of that wait in place of the done mark.
-- ARGV: for each group: consumer, dedupe ms, a count and that many digests,
--       a count and that many workflows: place, its last wait's token, lease token, and "" four times if it ends;
--         or else the new wait's token, phase, ms (or "" for no end) and record,
--       a count and that many messages that staged something:
--         place, id, routing key, number of sends, (token, record, due)..., number of writes, (length, words...)...
-- Returns: group, place and outcome for each message that did not simply commit: "duplicate"; "repeated", if this call has
--          begun its wait before; "overtaken", if another run has or may; or a refused write's error.
local ledger = ...
local call, prefix = ledger.call, ledger.prefix
-- How long a new wait is left to its own worker to open; and the due time of one that has no timeout.
local OPENING, NEVER = 5000, 9999999999999

---@param consumer string
---@param dedupe number
---@param digests string[]
local function mark_done(consumer, dedupe, digests)
  -- Marks that end within an eighth of the window share a set, which is named by its end and dropped as a whole.
  local width = math.max(1000, math.floor(dedupe / 8))
  local ends = math.ceil((ledger.now + dedupe) / width) * width
  local slice = ledger.whole(ends)
  local marks = prefix .. "done:" .. consumer .. ":" .. slice
  call("SADD", marks, unpack(digests))
  if call("ZADD", prefix .. "slices:" .. consumer, slice, slice) == 1 then
    call("ZADD", prefix .. "slices", slice, consumer .. ":" .. slice)
    -- The scanner unlinks it on time. Expiry, which can stall Redis, is for an app that no longer runs.
    call("PEXPIREAT", marks, ledger.whole(ends + 3600000))
  end
  call("HDEL", prefix .. "claims:" .. consumer, unpack(digests))
  ledger.count("done:" .. consumer, #digests)
end

---@param consumer string
---@param digest string
---@param state table
---@param at integer Where its workflow begins in ARGV.
local function begin_wait(consumer, digest, state, at)
  local records = prefix .. "waiting:" .. consumer
  ledger.write("HSET", records, digest, ARGV[at + 6])
  state.lease, state.attempts, state.lapses, state.wait, state.phase = 0, 0, 0, ARGV[at + 3], ARGV[at + 4]
  state.due = ARGV[at + 5] ~= "" and ledger.now + ARGV[at + 5] or NEVER
  ledger.save_state(consumer, digest, state)
  ledger.write(
    "ZADD",
    records .. ":due",
    ledger.whole(state.phase == "O" and ledger.now + OPENING or state.due),
    digest
  )
  if state.round > 0 then
    ledger.resolve(consumer .. ":" .. digest)
  end
end

---@param consumer string
---@param digests string[] Of those that have begun a wait.
local function count_waiting(consumer, digests)
  ledger.flush()
  call("UNLINK", ledger.keys_of({ "notes" }, consumer, digests)) -- Their records have the steps now.
  call("ZREM", prefix .. "deferred:" .. consumer, unpack(digests))
  ledger.count("waiting:" .. consumer, #digests)
end

---@param consumer string
---@param digests string[] Of those that are done, and may have had more than a first lease.
local function forget_history(consumer, digests)
  ledger.drop_notes(consumer, digests)
  for _, digest in ipairs(call("EXISTS", ledger.keys_of({ "failure" }, consumer, digests)) > 0 and digests or {}) do
    ledger.resolve(consumer .. ":" .. digest)
  end
end

---A run may end a workflow only from its last wait, and may begin a wait only while it holds the lease.
---@param consumer string
---@param digest string
---@param packed string
---@param at? integer Where its workflow begins in ARGV, if the run knows of one.
---@return string? outcome
---@return boolean? waits
local function judge_workflow(consumer, digest, packed, at)
  local state = ledger.state(packed)
  if not at or ARGV[at + 3] == "" then
    return packed and state.wait ~= (at and ARGV[at + 1] or "") and "overtaken" or nil
  elseif state.wait == ARGV[at + 3] then
    return "repeated"
  elseif state.token ~= ARGV[at + 2] or state.lease == 0 then
    return "overtaken"
  end
  begin_wait(consumer, digest, state, at)
  return nil, true
end

---Applies what one message has staged, if its commit is the first.
---@param at integer Where it begins in ARGV.
---@param consumer string
---@param digests string[]
---@param outcomes table<number, string>
---@return integer following
local function apply_staged(at, consumer, digests, outcomes)
  local place, id, routing_key, sends = ARGV[at] + 0, ARGV[at + 1], ARGV[at + 2], ARGV[at + 3] + 0
  local first = not outcomes[place]
  if first then
    ledger.count("sent", ledger.put(at + 4, sends))
  elseif outcomes[place] == "duplicate" and sends > 0 and call("HEXISTS", prefix .. "outbox", ARGV[at + 4]) == 1 then
    outcomes[place] = nil -- This very call has run before, and its reply was lost.
  end
  at = at + 5 + 3 * sends
  local refusals = {}
  for _ = 1, tonumber(ARGV[at - 1]) do
    local length = tonumber(ARGV[at])
    local result = first and redis.pcall(unpack(ARGV, at + 1, at + length))
    if type(result) == "table" and result.err and #refusals < 5 then
      local words = ARGV[at + 1] .. " " .. (length > 1 and string.sub(ARGV[at + 2], 1, 200) or "")
      refusals[#refusals + 1] = words .. ": " .. string.sub(result.err, 1, 200)
    end
    at = at + 1 + length
  end
  if refusals[1] then
    local text = "Redis refused a staged write: " .. table.concat(refusals, "; ")
    local fields = { "consumer", consumer, "routing_key", routing_key, "stage", "write", "round", "0", "error", text }
    local cause = consumer .. "\nwrite\nRedis refused a staged write"
    ledger.store(consumer .. "@write:" .. digests[place], "failed", cause, id, unpack(fields))
    outcomes[place] = text
  end
  return at
end

local reply = {}

---@param group integer
---@param at integer Where it begins in ARGV.
---@return integer following Where the next one does.
local function commit(group, at)
  local consumer, count = ARGV[at], tonumber(ARGV[at + 2])
  local digests = { unpack(ARGV, at + 3, at + 2 + count) }

  -- A state is written only while its message is not done, and the commit deletes it. So only a message without a
  -- state can have a done mark.
  local states = call("HMGET", prefix .. "claims:" .. consumer, unpack(digests))
  local workflows, flows_at = {}, at + 4 + count
  local staged_at = flows_at + 7 * ARGV[flows_at - 1] + 1
  for flow_at = flows_at, staged_at - 2, 7 do
    workflows[ARGV[flow_at] + 0] = flow_at
  end
  local winners, size, won, outcomes, noted, waiting, done = {}, 0, {}, {}, {}, {}, nil
  for place = 1, count do
    local digest, packed, waits = digests[place], states[place], nil
    if not packed then
      done = done or ledger.done(consumer, digests)
    end
    if won[digest] or (done and done[place]) then
      outcomes[place] = won[digest] == "waits" and "overtaken" or "duplicate"
    elseif workflows[place] or (packed and #packed > ledger.FRESH) then
      outcomes[place], waits = judge_workflow(consumer, digest, packed, workflows[place])
    end
    if waits then
      won[digest], waiting[#waiting + 1] = "waits", digest
    elseif not outcomes[place] then
      size = size + 1
      winners[size], won[digest] = digest, true
      if not packed or #packed > ledger.FRESH then
        noted[#noted + 1] = digest
      end
    end
  end
  if size > 0 then
    mark_done(consumer, ARGV[at + 1] + 0, winners)
  end
  if noted[1] then
    forget_history(consumer, noted)
  end
  if waiting[1] then
    count_waiting(consumer, waiting)
  end

  at = staged_at
  for _ = 1, tonumber(ARGV[at - 1]) do
    at = apply_staged(at, consumer, digests, outcomes)
  end
  for place, outcome in pairs(outcomes) do
    local last = #reply
    reply[last + 1], reply[last + 2], reply[last + 3] = group, place, outcome
  end
  return at
end

local group, at = 1, 1
while at <= #ARGV do
  group, at = group + 1, commit(group, at)
end
return reply
