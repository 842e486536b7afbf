-- Ends attempts that did not succeed, and lets their leases go.
-- ARGV: consumer, then for each: digest, token, kind ("retry", "final", or "free" or "defer" at no charge), wait ms, error, id,
--       for a final one how it was raised (message/raised.lua), and the seed of its staged ids or "".
-- Returns: for each, 1, or 0 if the lease is another's.
local ledger = ...
local consumer = ARGV[1]
local KEPT_ERRORS = 20

local reply = {}
for at = 2, #ARGV, 8 do
  local digest, kind = ARGV[at], ARGV[at + 2]
  local state = ledger.state_of(consumer, digest)
  local ours = state.token == ARGV[at + 1]
  if ours and state.lease > 0 then
    state.lease, state.due = 0, ledger.now + tonumber(ARGV[at + 3])
    local notes = ledger.prefix .. "notes:" .. consumer .. ":" .. digest
    if ARGV[at + 7] ~= "" then
      ledger.call("HSETNX", notes, "seed", "=" .. ARGV[at + 7])
    end
    if kind == "defer" then
      ledger.call("HINCRBY", notes, "deferred:count", 1)
      ledger.call("HSETNX", notes, "deferred:since", ledger.whole(ledger.now))
      ledger.call("HSET", notes, "deferred:reason", "=" .. ARGV[at + 4], "id", "=" .. ARGV[at + 5])
      ledger.call("HSET", notes, "deferred:round", state.round, "deferred:attempts", state.attempts)
      ledger.call("ZADD", ledger.prefix .. "deferred:" .. consumer, "NX", ledger.whole(ledger.now), digest)
      ledger.count("deferrals:" .. consumer, 1)
    elseif kind ~= "free" then
      if kind == "final" then
        ledger.call("ZREM", ledger.prefix .. "deferred:" .. consumer, digest)
        ledger.call("HSET", notes, "raised", "=" .. ledger.whole(state.round) .. " " .. ARGV[at + 6])
      end
      state.attempts, state.final = state.attempts + 1, kind == "final" and 1 or 0
      local note = string.format("%d %d %d ", state.round, state.attempts, ledger.now) .. ARGV[at + 4]
      local field = "error:" .. ledger.whole(math.min(state.attempts, KEPT_ERRORS))
      -- The id is for the report if the retry is lost. The "=" keeps it from being read as an error's note.
      ledger.call("HSET", notes, field, note, "id", "=" .. ARGV[at + 5])
      ledger.count((kind == "final" and "failed:" or "retried:") .. consumer, 1)
    end
    ledger.save_state(consumer, digest, state)
  end
  reply[#reply + 1] = ours and 1 or 0
end
return reply
