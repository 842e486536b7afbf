-- Settles parked messages that were taken, and then takes those that may run. ledger/lines.lua describes the keys.
-- ARGV: owner, holder, most messages, most bytes, lease ms, most at a time for one key, its rate limit (0 for none),
--       that limit's window ms, then for each to settle: action, token, round, ms, a new record or "". The actions:
--   finish   it is gone, and its key goes on
--   renew    it is still in hand
--   sleep    it comes back to the head of its line after ms, and keeps its key's slot until then
--   yield    the same, but other messages may have the slot meanwhile
--   hold     it has failed for good and keeps the slot. It comes back after ms, only to be looked at.
--   wake     whoever has put it to sleep, it comes back now. One that is in hand is left alone.
-- Returns: ms until more can be taken (-1 if unknown), how many are parked, their bytes, the time, then for each that is
--          taken: token, round, and its record or "" if it holds its key.
--
-- A call of a command costs Redis far more than one more argument does, so each step is made for a whole list.
local ledger = ...
local call, base, now = ledger.call, ledger.prefix .. "lines:" .. ARGV[1] .. ":", ledger.now
local records, due, slots, busy = base .. "records", base .. "due", base .. "slots", base .. "busy"
local turns, held, rounds, lengths = base .. "turns", base .. "held", base .. "rounds", base .. "lengths"
local holder, wanted, room, whole_now = ARGV[2], ARGV[3] + 0, ARGV[4] + 0, ledger.whole(now)
local concurrency, rate, window = ARGV[6] + 0, ARGV[7] + 0, ARGV[8] + 0

-- A full Redis refuses only a script's first write, and never a deletion. Lines must drain above all then.
call("UNLINK", ledger.prefix)

---@param verb string
---@param key string
---@param words any[]
---@return any reply
local function for_all(verb, key, words)
  return words[1] and call(verb, key, unpack(words)) or {}
end

---@param list any[]
---@param first any
---@param second any
local function push(list, first, second)
  local last = #list
  list[last + 1], list[last + 2] = first, second
end

---@param tokens string[]
---@return string[] keys
---@return table<string, integer> counts How many of the tokens each key has.
local function keys_of(tokens)
  local keys, counts = {}, {}
  for _, token in ipairs(tokens) do
    local key = string.sub(token, 15)
    keys[#keys + 1] = not counts[key] and key or nil
    counts[key] = (counts[key] or 0) + 1
  end
  return keys, counts
end

---@param slotted string[] Tokens that have one.
local function free_slots(slotted)
  local idle, fewer = {}, {}
  local keys, counts = keys_of(slotted)
  for index, running in ipairs(for_all("HMGET", busy, keys)) do
    local key = keys[index]
    local left = (tonumber(running) or 0) - counts[key]
    push(left > 0 and fewer or idle, key, left > 0 and left or nil)
  end
  for_all("HDEL", slots, slotted)
  for_all("HDEL", busy, idle)
  ledger.set_fields(busy, fewer)
end

---@param keys string[] They join the end of the turns, unless they wait there already.
local function offer(keys)
  local words = { keys[1] and "NX" }
  for _, key in ipairs(keys) do
    push(words, whole_now, key)
  end
  for_all("ZADD", turns, words)
end

local any_held, any_rounds = call("EXISTS", held) == 1, call("EXISTS", rounds) == 1

---@param tokens string[]
---@return (string|false)[] rounds
local function rounds_of(tokens)
  return any_rounds and for_all("HMGET", rounds, tokens) or {}
end

---@param tokens string[]
---@param slotted string[] Those of them that have a slot.
local function finish(tokens, slotted)
  local keys, counts = keys_of(tokens)
  local shorter, going_on, emptied = {}, {}, {}
  for index, length in ipairs(for_all("ZMSCORE", lengths, keys)) do
    local key = keys[index]
    local left = (length or 0) - counts[key]
    if left > 0 then
      push(shorter, ledger.whole(left), key)
    end
    table.insert(left > 0 and going_on or emptied, key)
  end
  for_all("HDEL", records, tokens)
  for_all("HDEL", rounds, any_rounds and tokens or {})
  for_all("ZREM", due, tokens)
  for_all("ZADD", lengths, shorter)
  for_all("ZREM", lengths, emptied)
  for_all("ZREM", turns, emptied)
  free_slots(slotted)
  offer(going_on)
end

---@return integer growth In bytes.
local function settle()
  local tokens, finished, slotted, gone, yielded, growth = {}, {}, {}, {}, {}, 0
  for at = 9, #ARGV, 5 do
    tokens[#tokens + 1] = ARGV[at + 1]
  end
  local holders, latest = for_all("HMGET", slots, tokens), rounds_of(tokens)
  for index, token in ipairs(tokens) do
    local at, its_holder = 4 + 5 * index, not yielded[token] and holders[index]
    local action, record = ARGV[at], ARGV[at + 4]
    local is_out = not gone[token] and (its_holder or call("ZSCORE", due, token))
    if action == "wake" then
      if is_out and call("ZSCORE", due, token) + 0 > now + ARGV[5] then
        call("ZADD", due, whole_now, token)
      end
    elseif is_out and latest[index] and latest[index] + 0 > ARGV[at + 2] + 0 and action ~= "renew" then
      call("ZADD", due, whole_now, token) -- A replay has taken its place meanwhile.
    elseif is_out and action == "finish" then
      finished[#finished + 1], gone[token], growth = token, true, growth - call("HSTRLEN", records, token)
      slotted[#slotted + 1] = its_holder and token or nil
      if any_held and call("HGET", held, string.sub(token, 15)) == token then
        call("HDEL", held, string.sub(token, 15))
      end
    elseif is_out and its_holder == holder then
      call("ZADD", due, ledger.due(ARGV[at + 3]), token)
      if record ~= "" then
        growth = growth + #record - call("HSTRLEN", records, token)
        call("HSET", records, token, record)
      end
      if action == "yield" then
        yielded[token] = true
        free_slots { token }
        offer { string.sub(token, 15) }
      elseif action == "hold" then
        any_held = true
        call("HSET", held, string.sub(token, 15), token)
      end
    end
  end
  finish(finished, slotted)
  return growth
end

local taken, bodies = {}, {}

---What is due has slept long enough, or its holder has died. One that holds its key never enters the line, so that a
---replay and a release always find it here.
local function wake()
  local tokens, woken = call("ZRANGEBYSCORE", due, "-inf", whole_now, "LIMIT", 0, 500), {}
  -- The last goes first, so that they keep their order.
  for index = #tokens, 1, -1 do
    local token, key = tokens[index], string.sub(tokens[index], 15)
    if any_held and call("HGET", held, key) == token then
      taken[#taken + 1], bodies[#taken + 1] = token, ""
    else
      woken[#woken + 1] = token
      call("LPUSH", base .. "line:" .. key, token)
    end
  end
  for_all("ZREM", due, woken)
  local slotted = {}
  for index, has in ipairs(for_all("HMGET", slots, woken)) do
    slotted[#slotted + 1] = has and woken[index] or nil
  end
  free_slots(slotted)
  offer((keys_of(woken)))
end

---@param key string
---@return number? allowed_at If the rate limit does not allow a start now.
local function note_start(key)
  local starts = base .. "starts:" .. key
  local oldest = tonumber(call("LINDEX", starts, -rate))
  if oldest and oldest + window > now then
    return math.min(oldest, now) + window
  elseif call("EXISTS", base .. "line:" .. key) == 1 then
    call("RPUSH", starts, whole_now)
    call("LTRIM", starts, -rate, -1)
    call("PEXPIRE", starts, ARGV[8])
  end
end

---Gives each of these keys one turn. The empty key stands for messages without one, and has no limits.
---@param keys string[]
local function give_turns(keys)
  local counts, busier, again, over = call("HMGET", busy, unpack(keys)), {}, {}, {}
  for index, key in ipairs(keys) do
    if room <= 0 then
      break
    end
    local running, most = tonumber(counts[index]) or 0, key == "" and math.huge or concurrency
    local later = running < most and key ~= "" and rate > 0 and note_start(key)
    local token = running < most and not later and call("LPOP", base .. "line:" .. key)
    if token then
      local record = call("HGET", records, token) or ""
      taken[#taken + 1], bodies[#taken + 1], wanted, room = token, record, wanted - 1, room - #record
      push(busier, key, running == 0 and "1" or running + 1)
    end
    if later or (token and running + 1 < most) then
      push(again, later and ledger.whole(later) or whole_now, key)
    else
      over[#over + 1] = key
    end
  end
  ledger.set_fields(busy, busier)
  for_all("ZADD", turns, again)
  for_all("ZREM", turns, over)
end

local growth = settle()
if wanted > 0 then
  wake()
end
-- Each round gives every key that is ready one turn, those that have waited longest first.
for _ = 1, wanted do
  local keys = wanted > 0 and room > 0 and call("ZRANGEBYSCORE", turns, "-inf", whole_now, "LIMIT", 0, wanted) or {}
  if not keys[1] then
    break
  end
  give_turns(keys)
end

local reply, holders, leases, lease_end = { -1, 0, 0, now }, {}, {}, ledger.due(ARGV[5]) ---@type any[], any[], any[], string
local their_rounds = rounds_of(taken)
for index, token in ipairs(taken) do
  local last = #reply
  reply[last + 1], reply[last + 2], reply[last + 3] = token, tonumber(their_rounds[index]) or 0, bodies[index]
  push(holders, token, holder)
  push(leases, lease_end, token)
end
ledger.set_fields(slots, holders)
for_all("ZADD", due, leases)

for _, index in ipairs { turns, due } do
  local first = tonumber(call("ZRANGE", index, 0, 0, "WITHSCORES")[2])
  local wait = first and math.max(0, first - now)
  reply[1] = wait and (reply[1] < 0 or wait < reply[1]) and wait or reply[1]
end
local size = "line bytes " .. ARGV[1]
reply[2] = call("HLEN", records)
reply[3] = growth ~= 0 and call("HINCRBY", ledger.prefix .. "totals", size, growth)
  or tonumber(call("HGET", ledger.prefix .. "totals", size))
  or 0
return reply
