-- Commits finished messages: the done mark, the staged writes and the staged sends, together and once.
-- ARGV: consumer, dedupe ms, count, that many digests, then for each message that staged something:
--       index, id, routing key, number of sends, (token, record, due)..., number of writes, (length, words...)...
-- Returns: index and outcome for each message that did not simply commit: "duplicate", or a refused write's error.
local ledger = ...
local prefix, consumer, count = ledger.prefix, ARGV[1], tonumber(ARGV[3])
local claims = prefix .. "claims:" .. consumer

-- A state is written only while its message is not done, and the commit deletes it. So only a message without a
-- state can have a done mark.
local digests = { unpack(ARGV, 4, 3 + count) }
local states = redis.call("HMGET", claims, unpack(digests))
local winners, size, won, outcomes, done = {}, 0, {}, {}, nil
for index = 1, count do
  local digest = digests[index]
  if not states[index] then
    done = done or ledger.done(consumer, digests)
  end
  if won[digest] or (done and done[index]) then
    outcomes[index] = "duplicate"
  else
    size = size + 1
    winners[size], won[digest] = digest, true
  end
end

if size > 0 then
  -- Marks that end within an eighth of the window share a set, which is named by its end and dropped as a whole.
  local dedupe = tonumber(ARGV[2])
  local width = math.max(1000, math.floor(dedupe / 8))
  local ends = math.ceil((ledger.now + dedupe) / width) * width
  local slice = ledger.whole(ends)
  local marks = prefix .. "done:" .. consumer .. ":" .. slice
  redis.call("SADD", marks, unpack(winners))
  if redis.call("ZADD", prefix .. "slices:" .. consumer, slice, slice) == 1 then
    redis.call("ZADD", prefix .. "slices", slice, consumer .. ":" .. slice)
    -- The scanner unlinks it on time. Expiry, which can stall Redis, is for an app that no longer runs.
    redis.call("PEXPIREAT", marks, ledger.whole(ends + 3600000))
  end
  redis.call("HDEL", claims, unpack(winners))
  ledger.count("done:" .. consumer, size)
end

for index = 1, count do
  if not outcomes[index] and (not states[index] or #states[index] > ledger.FRESH) then
    redis.call("UNLINK", prefix .. "notes:" .. consumer .. ":" .. digests[index])
    ledger.resolve(consumer .. ":" .. digests[index])
  end
end

local at = 4 + count
while at <= #ARGV do
  local index, id, routing_key, sends = ARGV[at] + 0, ARGV[at + 1], ARGV[at + 2], ARGV[at + 3] + 0
  local first = not outcomes[index]
  if first then
    ledger.count("sent", ledger.put(at + 4, sends))
  elseif sends > 0 and redis.call("HEXISTS", prefix .. "outbox", ARGV[at + 4]) == 1 then
    outcomes[index] = nil -- This very call has run before, and its reply was lost.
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
    ledger.store(consumer .. "@write:" .. digests[index], "failed", cause, id, unpack(fields))
    outcomes[index] = text
  end
end

local reply = {}
for index = 1, count do
  if outcomes[index] then
    reply[#reply + 1] = index
    reply[#reply + 1] = outcomes[index]
  end
end
return reply
