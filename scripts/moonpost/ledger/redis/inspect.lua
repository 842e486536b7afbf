-- Reads what the ledger knows of one message for one consumer.
-- ARGV: consumer, digest.
-- Returns: 1 if done, 1 if it has a state, lease ms left, round, attempts, lapses, ms until its retry, its notes,
--          1 if it is marked as lost.
local ledger = ...
local consumer, digest = ARGV[1], ARGV[2]

local packed = redis.call("HGET", ledger.prefix .. "claims:" .. consumer, digest)
local state = ledger.state(packed)
local marked = tonumber(redis.call("HGET", ledger.prefix .. "lost:" .. consumer, digest))
return {
  ledger.done(consumer, { digest })[1] and 1 or 0,
  packed and 1 or 0,
  math.max(0, state.lease - ledger.now),
  state.round,
  state.attempts,
  state.lapses,
  math.max(0, state.due - ledger.now),
  redis.call("HGETALL", ledger.prefix .. "notes:" .. consumer .. ":" .. digest),
  marked and packed and marked >= math.max(state.lease, state.due) and 1 or 0,
}
