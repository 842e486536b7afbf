-- Keeps events for their key, and knows who waits for each key. ledger/awaited.lua describes the keys.
-- ARGV: most events for one key, most waiters to return, then for each: action, consumer, key digest, and three more.
--   add     event name and ms to keep it, its identity, its record.
--           Returns "full"; or the key's first waiters, as one string.
--   look    a waiter, the events that it wants as pairs of name and stamp, "".
--           Returns the oldest event with one of those names and a later stamp, behind that stamp; or 0.
--   join    the same, and if there is none the waiter is noted
--   leave   the same, and the waiter is forgotten
local ledger = ...
local call, now = redis.call, ledger.now
local LINE = "(%d+) (%d+) ([^ ]+) (%x+)\n"

---@param events string
---@param plan string
---@param identity string
---@param record string
---@return "added"|"known"|"full"
local function add(events, plan, identity, record)
  local name, keep = string.match(plan, "^([^ ]+) (%d+)$")
  local lines, latest, last_end, known = {}, 0, now + keep, false
  for stamp, ends, its_name, its_identity in string.gmatch(call("HGET", events, "") or "", LINE) do
    latest = tonumber(stamp) or 0
    if tonumber(ends) <= now then
      call("HDEL", events, its_identity .. its_name)
    else
      lines[#lines + 1] = table.concat({ stamp, ends, its_name, its_identity }, " ") .. "\n"
      last_end, known = math.max(last_end, ends + 0), known or (its_name == name and its_identity == identity)
    end
  end
  if known or #lines >= tonumber(ARGV[1]) then
    return known and "known" or "full"
  end
  local stamp = string.format("%016d %d ", math.max(latest + 1, now * 1000), now + keep)
  call("HSET", events, "", table.concat(lines) .. stamp .. name .. " " .. identity .. "\n", identity .. name, record)
  call("PEXPIREAT", events, ledger.whole(last_end))
  return "added"
end

---@param events string
---@param wanted string
---@return string?
local function oldest(events, wanted)
  local index, after = wanted ~= "" and call("HGET", events, ""), {}
  for name, stamp in string.gmatch(index and wanted or "", "([^ ]+) (%d+)") do
    after[name] = tonumber(stamp)
  end
  for stamp, ends, name, identity in string.gmatch(index or "", LINE) do
    if after[name] and tonumber(stamp) > after[name] and tonumber(ends) > now then
      return stamp .. call("HGET", events, identity .. name)
    end
  end
end

local reply = {}
for at = 3, #ARGV, 6 do
  local action, consumer, key = ARGV[at], ARGV[at + 1], ARGV[at + 2]
  local events, waiters = ledger.prefix .. "events:" .. consumer .. ":" .. key, ledger.prefix .. "waiters:" .. consumer
  local start = string.sub(key, 1, 10)
  local result
  if action ~= "add" then
    result = oldest(events, ARGV[at + 4])
    if action == "leave" then
      call("ZREM", waiters, start .. ARGV[at + 3])
    elseif action == "join" and not result then
      call("ZADD", waiters, 0, start .. ARGV[at + 3])
    end
  else
    result = add(events, ARGV[at + 3], ARGV[at + 4], ARGV[at + 5])
    if result ~= "full" then
      ledger.count((result == "added" and "done:" or "duplicate:") .. consumer .. ".events", 1)
      local last = "[" .. start .. string.rep("\255", 18)
      result = table.concat(call("ZRANGEBYLEX", waiters, "[" .. start, last, "LIMIT", 0, ARGV[2]))
    end
  end
  reply[#reply + 1] = result or 0
end
return reply
