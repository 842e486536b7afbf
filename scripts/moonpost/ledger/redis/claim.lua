-- Decides what happens to each delivery, and leases those that are to run.
-- ARGV: for each group: consumer, token, lease ms, most attempts, most lapses, 1 if the worker runs nothing else,
--       a count and that many digests, a count and that many pairs of place and round (for rounds above 0).
-- Returns: group, place, verdict, detail for each delivery, except those that got a first lease. The verdicts:
--   done; waiting (as a workflow); stale (a later round exists); busy (ms left); spent; crashed; early (ms left);
--   suspect (must run alone); run (what `ledger.describe` gives).
local ledger = ...
local call, now = ledger.call, ledger.now
-- A lease that ends this much later than a new one would was taken before Redis's clock stepped back.
local STEP = 60000
-- How the token of a lease begins that was taken ahead of a free slot.
local AHEAD = "^next"

---@param at integer Where the group begins in ARGV.
---@param digest string
---@param state table
---@param round number
---@return string verdict
---@return any detail
local function judge(at, digest, state, round)
  local consumer, token, lease_end = ARGV[at], ARGV[at + 1], now + ARGV[at + 2]
  if state.waiting then
    return "waiting", 0
  elseif round < state.round then
    return "stale", 0
  elseif state.lease > now and state.token ~= token then
    if state.lease > lease_end + STEP then
      state.lease = lease_end
      ledger.save_state(consumer, digest, state)
    end
    return "busy", state.lease - now
  end
  if state.lease > 0 and state.token ~= token then
    local maybe_unstarted = not state.history and string.find(state.token, AHEAD)
    state.token, state.lease, state.lapses = nil, 0, state.lapses + (maybe_unstarted and 0 or 1)
  end
  if round > state.round then
    state.round, state.attempts, state.lapses, state.due, state.final = round, 0, 0, 0, 0
    state.phase = state.phase and "F"
  end
  local verdict, detail = "run", 0
  if state.lapses >= tonumber(ARGV[at + 4]) then
    verdict = "crashed"
  elseif state.final == 1 or state.attempts >= tonumber(ARGV[at + 3]) then
    verdict = "spent"
  elseif state.due > now then
    verdict, detail = "early", state.due - now
  elseif state.lapses >= 2 and ARGV[at + 5] ~= "1" then
    verdict = "suspect"
  else
    state.token, state.lease = token, lease_end
  end
  ledger.save_state(consumer, digest, state)
  return verdict, verdict == "run" and ledger.describe(consumer, digest, state, true) or detail
end

local reply = {}

---@param group integer
---@param at integer Where it begins in ARGV.
---@return integer following Where the next one does.
local function claim(group, at)
  local consumer, count = ARGV[at], tonumber(ARGV[at + 6])
  local claims, rounds_at = ledger.prefix .. "claims:" .. consumer, at + 7 + count
  local digests, rounds, following = { unpack(ARGV, at + 7, rounds_at - 1) }, {}, rounds_at + 1 + 2 * ARGV[rounds_at]
  for pair = rounds_at + 1, following - 1, 2 do
    rounds[tonumber(ARGV[pair])] = tonumber(ARGV[pair + 1])
  end

  local done, states = ledger.done(consumer, digests), call("HMGET", claims, unpack(digests))
  local fresh = string.format("%013d", now + ARGV[at + 2])
  local leases, size, seen, duplicates = {}, 0, {}, 0
  fresh = ARGV[at + 1] .. fresh
  for place = 1, count do
    local digest, verdict, detail = digests[place], nil, 0
    if done[place] then
      verdict, duplicates = "done", duplicates + 1
    elseif seen[digest] then
      verdict = "busy"
    elseif states[place] or rounds[place] then
      verdict, detail = judge(at, digest, ledger.state(states[place]), rounds[place] or 0)
    else
      leases[size + 1], leases[size + 2], size = digest, fresh, size + 2
    end
    seen[digest] = true
    if verdict then
      local last = #reply
      reply[last + 1], reply[last + 2], reply[last + 3], reply[last + 4] = group, place, verdict, detail
    end
  end

  ledger.set_fields(claims, leases)
  ledger.count("duplicate:" .. consumer, duplicates)
  return following
end

local group, at = 1, 1
while at <= #ARGV do
  group, at = group + 1, claim(group, at)
end
return reply
