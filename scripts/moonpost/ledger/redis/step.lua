-- Records the course of a step.
-- ARGV: consumer, digest, lease token, action, step name, result.
--   "start"   a once step is about to run. Only the lease's holder may.
--   "clear"   it has surely not happened.
--   "finish"  it has succeeded. That is so whoever holds the lease, and the first result stands.
-- Returns: the step's result for "finish"; else 1, or 0 if the lease is another's.
local ledger = ...
local consumer, digest, token, action = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local notes = ledger.prefix .. "notes:" .. consumer .. ":" .. digest
local started, result = "started:" .. ARGV[5], "step:" .. ARGV[5]

local packed = redis.call("HGET", ledger.prefix .. "claims:" .. consumer, digest)
local state = ledger.state(packed)
if action == "clear" then
  if redis.call("HGET", notes, started) == token then
    redis.call("HDEL", notes, started)
  end
  return 1
elseif action == "start" and (state.token ~= token or state.lease == 0) then
  return 0
elseif not packed then
  return ARGV[6]
end

ledger.save_state(consumer, digest, state)
if action == "start" then
  redis.call("HSET", notes, started, token)
  return 1
end
if redis.call("HSETNX", notes, result, ARGV[6]) == 1 then
  redis.call("HSET", notes, "place:" .. ARGV[5], redis.call("HINCRBY", notes, "steps", 1))
end
redis.call("HDEL", notes, started)
return redis.call("HGET", notes, result)
