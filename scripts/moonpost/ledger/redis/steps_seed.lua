-- Records steps and waits as finished for a message that has not run, as the test kit does before it delivers that message.
-- ARGV: consumer, digest, a workflow's record and its last wait's token, why it is being undone (each "" for none),
--       then each step's name and result.
local ledger = ...
local consumer, digest = ARGV[1], ARGV[2]
local notes = ledger.prefix .. "notes:" .. consumer .. ":" .. digest
local state = ledger.state_of(consumer, digest)

if ARGV[3] ~= "" then
  ledger.call("HSET", ledger.prefix .. "waiting:" .. consumer, digest, ARGV[3])
  state.phase, state.wait = "F", ARGV[4]
end
if ARGV[5] ~= "" then
  ledger.call("HSET", notes, "undo", "=" .. ARGV[5])
end
ledger.save_state(consumer, digest, state)
for at = 6, #ARGV, 2 do
  ledger.call("HSET", notes, "step:" .. ARGV[at], ARGV[at + 1])
end
return 1
