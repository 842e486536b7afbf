-- Settles parked messages that were taken, and then takes those that may run. ledger/lines.lua describes the keys.
-- ARGV: owner, holder, most messages, most bytes, lease ms, most at a time for one key, its rate limit (0 for none),
--       that limit's window ms, then for each to settle: action, token, round, ms, a new record or "". The actions:
--   finish   it is gone, and its key goes on
--   renew    it is still in hand
--   sleep    it comes back to the head of its line after ms, and keeps its key's slot until then
--   yield    the same, but other messages may have the slot meanwhile
--   hold     it has failed for good and keeps the slot. It comes back after ms, only to be looked at.
-- Returns: ms until more can be taken (-1 if unknown), how many are parked, their bytes, then for each that is taken:
--          token, round, and its record or "" if it holds its key.
local ledger = ...
local call, base, now = redis.call, ledger.prefix .. "lines:" .. ARGV[1] .. ":", ledger.now
local records, due, slots, busy = base .. "records", base .. "due", base .. "slots", base .. "busy"
local turns, held, rounds, whole_now = base .. "turns", base .. "held", base .. "rounds", ledger.whole(now)
local holder, wanted, room = ARGV[2], ARGV[3] + 0, ARGV[4] + 0
local concurrency, rate, window = ARGV[6] + 0, ARGV[7] + 0, ARGV[8] + 0

-- A full Redis refuses only a script's first write, and never a deletion. Lines must drain above all then.
call("UNLINK", ledger.prefix)

---@param token string
---@param key string
local function free_slot(token, key)
  if call("HDEL", slots, token) == 1 and call("HINCRBY", busy, key, -1) <= 0 then
    call("HDEL", busy, key)
  end
  if call("EXISTS", base .. "line:" .. key) == 1 then
    call("ZADD", turns, "NX", whole_now, key)
  end
end

local bytes = 0
for at = 9, #ARGV, 5 do
  local action, token = ARGV[at], ARGV[at + 1]
  local key, is_out = string.sub(token, 15), call("ZSCORE", due, token)
  local round = is_out and tonumber(call("HGET", rounds, token)) or 0
  if is_out and round > tonumber(ARGV[at + 2]) and action ~= "renew" then
    call("ZADD", due, whole_now, token) -- A replay has taken its place meanwhile.
  elseif is_out and action == "finish" then
    bytes = bytes - call("HSTRLEN", records, token)
    call("HDEL", records, token)
    call("ZREM", due, token)
    if round > 0 then
      call("HDEL", rounds, token)
    end
    if call("HGET", held, key) == token then
      call("HDEL", held, key)
    end
    if tonumber(call("ZINCRBY", base .. "lengths", -1, key)) <= 0 then
      call("ZREM", base .. "lengths", key)
    end
    free_slot(token, key)
  elseif is_out and call("HGET", slots, token) == holder then
    call("ZADD", due, ledger.due(ARGV[at + 3]), token)
    if ARGV[at + 4] ~= "" then
      bytes = bytes + #ARGV[at + 4] - call("HSTRLEN", records, token)
      call("HSET", records, token, ARGV[at + 4])
    end
    if action == "yield" then
      free_slot(token, key)
    elseif action == "hold" then
      call("HSET", held, key, token)
    end
  end
end

-- What is due has slept long enough, or its holder has died. The last goes first, so that they keep their order.
local woken = wanted > 0 and call("ZRANGEBYSCORE", due, "-inf", whole_now, "LIMIT", 0, 500) or {}
for index = #woken, 1, -1 do
  local token = woken[index]
  call("ZREM", due, token)
  call("LPUSH", base .. "line:" .. string.sub(token, 15), token)
  free_slot(token, string.sub(token, 15))
end

---@param key string
---@return number? allowed_at If the rate limit does not allow a start now.
local function note_start(key)
  local starts = base .. "starts:" .. key
  local oldest = tonumber(call("LINDEX", starts, -rate))
  if oldest and oldest + window > now then
    return math.min(oldest, now) + window
  end
  call("RPUSH", starts, whole_now)
  call("LTRIM", starts, -rate, -1)
  call("PEXPIRE", starts, ARGV[8])
end

local reply, lease_end = { -1, 0, 0 }, ledger.due(ARGV[5]) ---@type any[], string

---Gives a key one turn. The empty key stands for messages without one, and has no limits.
---@param key string
local function turn(key)
  local line, most = base .. "line:" .. key, key == "" and math.huge or concurrency
  local running = tonumber(call("HGET", busy, key)) or 0
  local later = running < most and key ~= "" and rate > 0 and note_start(key)
  local token = running < most and not later and call("LPOP", line)
  if token then
    local record, last = call("HGET", held, key) ~= token and call("HGET", records, token) or "", #reply
    call("HSET", busy, key, running + 1)
    call("HSET", slots, token, holder)
    call("ZADD", due, lease_end, token)
    reply[last + 1], reply[last + 2], reply[last + 3] = token, tonumber(call("HGET", rounds, token)) or 0, record
    wanted, room = wanted - 1, room - #record
  end
  if later or (token and running + 1 < most and call("EXISTS", line) == 1) then
    call("ZADD", turns, later and ledger.whole(later) or whole_now, key)
  else
    call("ZREM", turns, key)
  end
end

-- Each round gives every key that is ready one turn, those that have waited longest first.
for _ = 1, wanted do
  local keys = wanted > 0 and room > 0 and call("ZRANGEBYSCORE", turns, "-inf", whole_now, "LIMIT", 0, wanted) or {}
  if not keys[1] then
    break
  end
  for _, key in ipairs(keys) do
    if room > 0 then
      turn(key)
    end
  end
end

for _, index in ipairs { turns, due } do
  local first = tonumber(call("ZRANGE", index, 0, 0, "WITHSCORES")[2])
  local wait = first and math.max(0, first - now)
  reply[1] = wait and (reply[1] < 0 or wait < reply[1]) and wait or reply[1]
end
local size = "line bytes " .. ARGV[1]
reply[2] = call("HLEN", records)
reply[3] = bytes ~= 0 and call("HINCRBY", ledger.prefix .. "totals", size, bytes)
  or tonumber(call("HGET", ledger.prefix .. "totals", size))
  or 0
return reply
