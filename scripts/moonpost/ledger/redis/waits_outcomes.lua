-- Takes the outcomes of gathers' items. An item's first outcome counts, and only while its gather waits.
-- ARGV: most bytes for one gather, then for each: consumer, digest, wait token, index, outcome.
-- Returns: for each, 1 if it has ended the wait, or else 0.
local ledger = ...
local call, reply = ledger.call, {}

for at = 2, #ARGV, 5 do
  local consumer, digest, token, outcome = ARGV[at], ARGV[at + 1], ARGV[at + 2], ARGV[at + 4]
  local state, gathered = ledger.state_of(consumer, digest), ledger.prefix .. "gathered:" .. consumer .. ":" .. digest
  local answer
  if state.waiting and state.wait == token and call("HSETNX", gathered, token .. ARGV[at + 3], outcome) == 1 then
    answer = call("HINCRBY", gathered, token .. "bytes", #outcome) > tonumber(ARGV[1]) and "l"
      or call("HINCRBY", gathered, token .. "left", -1) == 0 and "g"
  end
  if answer then
    ledger.answer(consumer, digest, state, answer)
  end
  reply[#reply + 1] = answer and 1 or 0
end
return reply
