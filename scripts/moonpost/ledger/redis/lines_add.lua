-- Parks messages at the end of their keys' lines. ledger/lines.lua describes the keys.
-- ARGV: owner, limit (0 for none), then for each: token, round, record.
-- Returns: how many are parked, their bytes, then for each: "added", "full", "known", or "holding" if it is known and
--          holds its key.
local ledger = ...
local call, base, limit = ledger.call, ledger.prefix .. "lines:" .. ARGV[1] .. ":", tonumber(ARGV[2])
local records, now = base .. "records", ledger.whole(ledger.now)

---A replay of a message that is still here takes its place.
---@param at integer Where it begins in ARGV.
---@return string status
---@return integer growth In bytes.
local function meet_again(at)
  local token, key = ARGV[at], string.sub(ARGV[at], 15)
  local holding = call("HGET", base .. "held", key) == token
  if ARGV[at + 1] + 0 <= (tonumber(call("HGET", base .. "rounds", token)) or 0) then
    return holding and "holding" or "known", 0
  end
  local growth = #ARGV[at + 2] - call("HSTRLEN", records, token)
  call("HSET", records, token, ARGV[at + 2])
  call("HSET", base .. "rounds", token, ARGV[at + 1])
  if holding then
    call("HDEL", base .. "held", key)
    call("ZADD", base .. "due", now, token)
  end
  return "added", growth
end

local count, bytes, added, keys, lines = call("HLEN", records), 0, 0, {}, {}
local reply = { 0, 0 } ---@type any[]
for at = 3, #ARGV, 3 do
  local token, status, growth = ARGV[at], "added", #ARGV[at + 2]
  if limit > 0 and count >= limit and call("HEXISTS", records, token) == 0 then
    status, growth = "full", 0
  elseif call("HSETNX", records, token, ARGV[at + 2]) == 0 then
    status, growth = meet_again(at)
  else
    local key = string.sub(token, 15)
    if not lines[key] then
      lines[key], keys[#keys + 1] = {}, key
    end
    table.insert(lines[key], token)
    if ARGV[at + 1] ~= "0" then
      call("HSET", base .. "rounds", token, ARGV[at + 1])
    end
    count, added = count + 1, added + 1
  end
  reply[#reply + 1], bytes = status, bytes + growth
end

if keys[1] then
  local before, lengths, turns = call("ZMSCORE", base .. "lengths", unpack(keys)), {}, {}
  for index, key in ipairs(keys) do
    -- A key with others in its line is among the turns already, or joins them when one of its slots is freed.
    if call("RPUSH", base .. "line:" .. key, unpack(lines[key])) == #lines[key] then
      table.insert(turns, now)
      table.insert(turns, key)
    end
    lengths[2 * index - 1], lengths[2 * index] = ledger.whole((before[index] or 0) + #lines[key]), key
  end
  call("ZADD", base .. "lengths", unpack(lengths))
  if turns[1] then
    call("ZADD", base .. "turns", "NX", unpack(turns))
  end
end

ledger.count("sent", limit > 0 and added or 0)
reply[1], reply[2] = count, call("HINCRBY", ledger.prefix .. "totals", "line bytes " .. ARGV[1], bytes)
return reply
