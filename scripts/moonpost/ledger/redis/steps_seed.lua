-- Records steps as finished for a message that has not run, as the test kit does before it delivers that message.
-- ARGV: consumer, digest, then each step's name and result.
local ledger = ...
local consumer, digest = ARGV[1], ARGV[2]

ledger.save_state(consumer, digest, ledger.state(redis.call("HGET", ledger.prefix .. "claims:" .. consumer, digest)))
for at = 3, #ARGV, 2 do
  redis.call("HSET", ledger.prefix .. "notes:" .. consumer .. ":" .. digest, "step:" .. ARGV[at], ARGV[at + 1])
end
return 1
