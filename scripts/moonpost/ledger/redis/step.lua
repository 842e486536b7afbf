-- Records the course of steps.
-- ARGV: consumer, then for each: digest, lease token, action, step name, value, mark, the seed of its staged ids or "".
--   "start"   a once step is about to run. Only the lease's holder may.
--   "clear"   it has surely not happened.
--   "finish"  it has succeeded, with the value as its result. That is so whoever holds the lease, and the first result
--             stands. The mark is its place among the message's steps, and 1 if it has an undo.
--   "undo"    the message is to be undone, with the value as the reason. Only the lease's holder may say so.
-- Returns: for each, the step's result for "finish"; else 1, or 0 if the lease is another's.
local ledger = ...
local call, consumer = ledger.call, ARGV[1]

---@param at integer Where it begins in ARGV.
---@return string|integer
local function record(at)
  local digest, token, action, name, value = unpack(ARGV, at, at + 4)
  local notes, started = ledger.prefix .. "notes:" .. consumer .. ":" .. digest, "started:" .. name
  local packed = ledger.get(ledger.prefix .. "claims:" .. consumer, digest)
  if action == "clear" then
    if call("HGET", notes, started) == token then
      call("HDEL", notes, started)
    end
    return 1
  elseif action ~= "finish" then
    local state = ledger.state(packed)
    if state.token ~= token or state.lease == 0 then
      return 0
    end
  elseif not packed then
    return value
  end

  local first_note = #packed == ledger.FRESH
  if first_note then
    ledger.save_state(consumer, digest, ledger.state(packed))
  end
  if ARGV[at + 6] ~= "" then
    call("HSETNX", notes, "seed", "=" .. ARGV[at + 6])
  end
  if action ~= "finish" then
    call("HSET", notes, action == "start" and started or "undo", action == "start" and token or "=" .. value)
    return 1
  end
  local earlier = first_note and {} or call("HMGET", notes, "step:" .. name, started)
  if not earlier[1] then
    call("HSET", notes, "step:" .. name, value, "ran:" .. name, "=" .. ledger.whole(ledger.now) .. " " .. ARGV[at + 5])
  end
  if earlier[2] then
    call("HDEL", notes, started)
  end
  return earlier[1] or value
end

local reply = {}
for at = 2, #ARGV, 7 do
  reply[#reply + 1] = record(at)
end
return reply
