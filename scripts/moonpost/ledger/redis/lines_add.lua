-- Parks messages at the end of their keys' lines. ledger/lines.lua describes the keys.
-- ARGV: owner, limit (0 for none), then for each: token, round, record.
-- Returns: how many are parked, their bytes, then for each: "added", "full", "known", or "holding" if it is known and
--          holds its key.
local ledger = ...
local call, base, limit = redis.call, ledger.prefix .. "lines:" .. ARGV[1] .. ":", tonumber(ARGV[2])
local records, now = base .. "records", ledger.whole(ledger.now)

local count, bytes, added = call("HLEN", records), 0, 0
local reply = { 0, 0 } ---@type any[]
for at = 3, #ARGV, 3 do
  local token, round, record = ARGV[at], ARGV[at + 1] + 0, ARGV[at + 2]
  local key, size, status = string.sub(token, 15), call("HSTRLEN", records, token), "added"
  local holding = size > 0 and call("HGET", base .. "held", key) == token
  if size > 0 and round <= (tonumber(call("HGET", base .. "rounds", token)) or 0) then
    status = holding and "holding" or "known"
  elseif size == 0 and limit > 0 and count >= limit then
    status = "full"
  else
    -- A replay of a message that is still here takes its place.
    call("HSET", records, token, record)
    bytes = bytes + #record - size
    if round > 0 then
      call("HSET", base .. "rounds", token, round)
    end
    if holding then
      call("HDEL", base .. "held", key)
      call("ZADD", base .. "due", now, token)
    elseif size == 0 then
      call("RPUSH", base .. "line:" .. key, token)
      call("ZINCRBY", base .. "lengths", 1, key)
      call("ZADD", base .. "turns", "NX", now, key)
      count, added = count + 1, added + 1
    end
  end
  reply[#reply + 1] = status
end

ledger.count("sent", limit > 0 and added or 0)
reply[1], reply[2] = count, call("HINCRBY", ledger.prefix .. "totals", "line bytes " .. ARGV[1], bytes)
return reply
