-- Claims failure records that are owed a call of `on_failed` or `on_recovered`, by pushing their due time on.
-- A call of a hook that the caller lacks is left to a worker that has it. If none has asked lately, it is written off.
-- ARGV: the caller's hooks ("f", "r", both or none), most records, most bytes, milliseconds to push.
-- Returns: milliseconds until the caller can claim more (-1 if unknown), then for each: key, its next hook, that hook's
--          number, how often it has failed, the size of the record's messages, and its new due time.
local ledger = ...
local call, owed, totals = ledger.call, ledger.prefix .. "failures:owed", ledger.prefix .. "totals"
local REFRESH, LATELY, STRETCH = 10000, 300000, 200

local ours, wanted = {}, {}
for _, hook in ipairs { "f", "r" } do
  local age = ledger.now - (tonumber(call("HGET", totals, "hook_" .. hook)) or 0)
  ours[hook], wanted[hook] = string.find(ARGV[1], hook, 1, true), age < LATELY
  if ours[hook] and math.abs(age) > REFRESH then
    redis.pcall("HSET", totals, "hook_" .. hook, ledger.whole(ledger.now)) -- A full Redis refuses it.
  end
end

local reply, calls, bytes, left = { -1 }, tonumber(ARGV[2]), tonumber(ARGV[3]), false ---@type any[], any, any, boolean
for _, key in ipairs(call("ZRANGEBYSCORE", owed, "-inf", ledger.whole(ledger.now), "LIMIT", 0, STRETCH)) do
  if calls <= 0 or bytes <= 0 then
    return reply
  end
  local record = ledger.prefix .. "failure:" .. key
  local stored = call("HMGET", record, "owed", "paid", "hook_failures")
  local hooks, number, last = stored[1] or "", (tonumber(stored[2]) or 0) + 1, #reply
  local hook = string.sub(hooks, number, number)
  if ours[hook] then
    local size, due = ledger.failure_size(key), ledger.due(ARGV[4])
    call("ZADD", owed, due, key)
    reply[last + 1], reply[last + 2], reply[last + 3] = key, hook, number
    reply[last + 4], reply[last + 5], reply[last + 6] = tonumber(stored[3]) or 0, size, due
    calls, bytes = calls - 1, bytes - size
  elseif wanted[hook] then
    left = true
  else
    if number >= #hooks then
      call("ZREM", owed, key)
    end
    if number <= #hooks then
      call("HSET", record, "paid", ledger.whole(number), "hook_failures", "0")
    end
  end
end

local first = call("ZRANGE", owed, 0, 0, "WITHSCORES")
if first[2] and not left then
  reply[1] = math.max(0, tonumber(first[2]) - ledger.now)
end
return reply
