-- Reads the records of messages that wait. It finds them by their claims, which are small whatever the bodies are.
-- ARGV: consumer, text that a record's head must hold, most bytes to read, then a scan's cursor and count; or "" and digests.
-- Returns: the next cursor, how many it looked at, the digests that it had no room to read, then for each that waits:
--          digest, the head of its record, and when its wait ends.
local ledger = ...
local call, consumer, room = ledger.call, ARGV[1], ARGV[3] + 0
local claims, page = ledger.prefix .. "claims:" .. consumer, { "0", {} }

if ARGV[4] ~= "" then
  page = call("HSCAN", claims, ARGV[4], "COUNT", ARGV[5])
else
  for at = 5, #ARGV do
    page[2][2 * at - 9], page[2][2 * at - 8] = ARGV[at], call("HGET", claims, ARGV[at])
  end
end
local unread, found = {}, {}
for at = 1, #page[2], 2 do
  local digest, state = page[2][at], ledger.state(page[2][at + 1])
  if state.waiting and room <= 0 then
    unread[#unread + 1] = digest
  elseif state.waiting then
    local head, size = ledger.workflow_head(consumer, digest)
    found[#found + 1] = string.find(head, ARGV[2], 1, true) and { digest, head, state.due } or nil
    room = room - size
  end
end
return { page[1], #page[2] / 2, unread, found }
