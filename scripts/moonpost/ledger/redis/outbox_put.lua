-- Accepts messages into the outbox, as far as its limit allows.
-- ARGV: limit (0 for our own hops, which are never refused), then token, record, due for each.
-- Returns: how many were accepted, from the first on.
local ledger = ...
local outbox, limit = ledger.prefix .. "outbox", tonumber(ARGV[1])
local count = math.floor((#ARGV - 1) / 3)

ledger.loosen(2, 3)
local room = limit > 0 and limit - ledger.outbox_size() or count
if room < count then
  room = room + ledger.parked "outbox:parked"
end
if room < count then
  -- Records from a first run of this same call take no more room.
  local kept = 0
  while kept < count and ledger.call("HEXISTS", outbox, ARGV[2 + 3 * kept]) == 1 do
    kept = kept + 1
  end
  count = math.min(count, kept + math.max(room, 0))
end

local added = ledger.put(2, count)
ledger.count("sent", limit > 0 and added or 0)
return count
