-- Keeps the items of a gather until they are sent. ledger/gathers.lua describes the keys.
-- ARGV: "add", consumer, digest, lease token, wait token, how many items there are in all, how many came before these,
--       then each item's outbox token and record as one string.
--   Returns: 1, or 0 if the lease is another's.
-- ARGV: "send", consumer, digest, wait token, most items, most bytes.
--   Moves items to the outbox. Returns: how many are left.
local ledger = ...
local call, key = ledger.call, ARGV[2] .. ":" .. ARGV[3]
local state, items = ledger.state_of(ARGV[2], ARGV[3]), ledger.prefix .. "items:" .. key

if ARGV[1] == "add" then
  if state.token ~= ARGV[4] or state.lease == 0 then
    return 0
  elseif ARGV[7] == "0" then
    -- With a history, the commit or the discard of this message deletes them.
    ledger.save_state(ARGV[2], ARGV[3], state)
    call("UNLINK", items)
    call("HSET", ledger.prefix .. "gathered:" .. key, ARGV[5] .. "left", ARGV[6])
  end
  if call("LLEN", items) == tonumber(ARGV[7]) then
    call("RPUSH", items, unpack(ARGV, 8))
  end
  return 1
elseif not state.waiting or state.wait ~= ARGV[4] then
  return 0
end

local records, dues, room, now = {}, {}, ARGV[6] + 0, ledger.whole(ledger.now)
while #records < 2 * ARGV[5] and room > 0 do
  local item, last = call("LPOP", items), #records
  if not item then
    break
  end
  records[last + 1], records[last + 2] = string.sub(item, 1, 16), string.sub(item, 17)
  dues[last + 1], dues[last + 2], room = now, records[last + 1], room - #item
end
if records[1] then
  ledger.count("sent", call("HSET", ledger.prefix .. "outbox", unpack(records)))
  call("ZADD", ledger.prefix .. "outbox:due", unpack(dues))
end
return call("LLEN", items)
