-- Commits finished messages: the done mark, the staged writes and the staged sends, together and once.
-- ARGV: for each group: consumer, dedupe ms, a count and that many digests, a count and that many messages that staged
--       something: place, id, routing key, number of sends, (token, record, due)..., number of writes, (length, words...)...
-- Returns: group, place and outcome for each message that did not simply commit: "duplicate", or a refused write's error.
local ledger = ...
local call, prefix = redis.call, ledger.prefix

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
  elseif sends > 0 and call("HEXISTS", prefix .. "outbox", ARGV[at + 4]) == 1 then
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
  local winners, size, won, outcomes, done = {}, 0, {}, {}, nil
  for place = 1, count do
    local digest = digests[place]
    if not states[place] then
      done = done or ledger.done(consumer, digests)
    end
    if won[digest] or (done and done[place]) then
      outcomes[place] = "duplicate"
    else
      size = size + 1
      winners[size], won[digest] = digest, true
    end
  end
  if size > 0 then
    mark_done(consumer, ARGV[at + 1] + 0, winners)
  end
  for place = 1, count do
    if not outcomes[place] and (not states[place] or #states[place] > ledger.FRESH) then
      ledger.drop_notes(consumer .. ":" .. digests[place])
      ledger.resolve(consumer .. ":" .. digests[place])
    end
  end

  at = at + 4 + count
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
