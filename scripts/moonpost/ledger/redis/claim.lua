-- Decides what happens to each of a consumer's deliveries, and leases those that are to run.
-- ARGV: consumer, token, lease ms, most attempts, most lapses, 1 if the worker runs nothing else, count,
--       that many digests, then index and round for each delivery that is not of round 0.
-- Returns: index, verdict, number for each delivery, except those that got a first lease. The verdicts:
--   done; stale (a later round exists); busy (ms left); spent, crashed (attempts); early (ms left);
--   suspect (must run alone); run (attempts so far).
local ledger = ...
local consumer, token, count = ARGV[1], ARGV[2], tonumber(ARGV[7])
local claims, now = ledger.prefix .. "claims:" .. consumer, ledger.now
local lease_end = now + tonumber(ARGV[3])
-- A lease that ends this much later than a new one would was taken before Redis's clock stepped back.
local STEP = 60000

---@param digest string
---@param state table
---@param round number
---@return string verdict
---@return number
local function judge(digest, state, round)
  if round < state.round then
    return "stale", 0
  elseif state.lease > now and state.token ~= token then
    if state.lease > lease_end + STEP then
      state.lease = lease_end
      ledger.save_state(consumer, digest, state)
    end
    return "busy", state.lease - now
  end
  if state.lease > 0 and state.token ~= token then
    state.token, state.lease, state.lapses = nil, 0, state.lapses + 1
  end
  if round > state.round then
    state.round, state.attempts, state.lapses, state.due, state.final = round, 0, 0, 0, 0
  end
  local verdict, number = "run", state.attempts
  if state.lapses >= tonumber(ARGV[5]) then
    verdict = "crashed"
  elseif state.final == 1 or state.attempts >= tonumber(ARGV[4]) then
    verdict = "spent"
  elseif state.due > now then
    verdict, number = "early", state.due - now
  elseif state.lapses >= 2 and ARGV[6] ~= "1" then
    verdict = "suspect"
  else
    state.token, state.lease = token, lease_end
  end
  ledger.save_state(consumer, digest, state)
  return verdict, number
end

local digests, rounds = { unpack(ARGV, 8, 7 + count) }, {}
for at = 8 + count, #ARGV, 2 do
  rounds[tonumber(ARGV[at])] = tonumber(ARGV[at + 1])
end

local done, states = ledger.done(consumer, digests), redis.call("HMGET", claims, unpack(digests))
local fresh = token .. string.format("%013d", lease_end)
local reply, leases, size, seen, duplicates = {}, {}, 0, {}, 0
for index = 1, count do
  local digest, verdict, number = digests[index], nil, 0
  if done[index] then
    verdict, duplicates = "done", duplicates + 1
  elseif seen[digest] then
    verdict = "busy"
  elseif states[index] or rounds[index] then
    verdict, number = judge(digest, ledger.state(states[index]), rounds[index] or 0)
  else
    leases[size + 1], leases[size + 2], size = digest, fresh, size + 2
  end
  seen[digest] = true
  if verdict then
    local last = #reply
    reply[last + 1], reply[last + 2], reply[last + 3] = index, verdict, number
  end
end

if size > 16 then
  -- Redis keeps a small hash as a list, and scans it for each field. A long value makes it a table until it is empty.
  redis.call("HSET", claims, "", string.rep(" ", 65), unpack(leases))
  redis.call("HDEL", claims, "")
elseif size > 0 then
  redis.call("HSET", claims, unpack(leases))
end
ledger.count("duplicate:" .. consumer, duplicates)
return reply
