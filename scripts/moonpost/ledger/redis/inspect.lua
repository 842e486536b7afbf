-- Reads what the ledger knows of messages.
-- ARGV: for each: consumer, digest.
-- Returns: for each, a list: 1 if done, 1 if it has a state, lease ms left, round, attempts, lapses, ms until its retry or
--          the end of its wait, its notes, 1 if it is marked as lost, and a workflow's phase and the head of its record.
local ledger = ...
local call, prefix, reply = redis.call, ledger.prefix, {}

for at = 1, #ARGV, 2 do
  local consumer, digest = ARGV[at], ARGV[at + 1]
  local packed = call("HGET", prefix .. "claims:" .. consumer, digest)
  local state = ledger.state(packed)
  local marked = state.lease <= ledger.now and tonumber(call("HGET", prefix .. "lost:" .. consumer, digest))
  reply[#reply + 1] = {
    not packed and ledger.done(consumer, { digest })[1] and 1 or 0,
    packed and 1 or 0,
    math.max(0, state.lease - ledger.now),
    state.round,
    state.attempts,
    state.lapses,
    math.max(0, state.due - ledger.now),
    call("HGETALL", prefix .. "notes:" .. consumer .. ":" .. digest),
    marked and packed and marked >= math.max(state.lease, state.due) and 1 or 0,
    state.phase or "",
    state.phase and ledger.workflow_head(consumer, digest) or "",
  }
end
return reply
