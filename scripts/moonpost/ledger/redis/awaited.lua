-- Keeps events for their key, and knows who waits for each key. ledger/awaited.lua describes the keys.
-- ARGV: most events for one key, most waiters to return, then for each: action, consumer, key digest, and three more.
--   add     event name and ms to keep it, its identity, its record. Returns "full", or what `offer` does.
--   offer   the waiter after which a page begins, "", "". Returns the last waiter of that page if the page is full, or "";
--           and then a waiter and its event for each one that an event of the key answers.
--   join    a waiter, the events that it wants as pairs of name and stamp, "".
--           Returns its event; or 0, and then the waiter is noted.
--   leave   the same, but the waiter is forgotten
-- A waiter's event is the oldest with one of its names and a later stamp. It is returned behind its own stamp.
local ledger = ...
local call, now = ledger.call, ledger.now
local LINE = "(%d+) (%d+) ([^ ]+) (%x+)\n"
-- Where the start of the key's digest ends in a member of the waiters, and where the waiter does; and what sorts after any.
local START, WAITER, BEYOND = 10, 28, string.rep("\255", 19)

---@param events string
---@param plan string
---@param identity string
---@param record string
---@return "added"|"known"|"full"
---@return string index The key's events, a line each.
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
    return known and "known" or "full", table.concat(lines)
  end
  local stamp = string.format("%016d %d ", math.max(latest + 1, now * 1000), now + keep)
  local index = table.concat(lines) .. stamp .. name .. " " .. identity .. "\n"
  call("HSET", events, "", index, identity .. name, record)
  call("PEXPIREAT", events, ledger.whole(last_end))
  return "added", index
end

---@param events string
---@param index string
---@param wanted string
---@return string?
local function oldest(events, index, wanted)
  local after = {}
  for name, stamp in string.gmatch(wanted, "([^ ]+) (%d+)") do
    after[name] = tonumber(stamp)
  end
  for stamp, ends, name, identity in string.gmatch(index, LINE) do
    if after[name] and tonumber(stamp) > after[name] and tonumber(ends) > now then
      return stamp .. call("HGET", events, identity .. name)
    end
  end
end

---@param events string
---@param index string
---@param waiters string
---@param start string
---@param after string
---@return string[]
local function offer(events, index, waiters, start, after)
  local page = call("ZRANGEBYLEX", waiters, "(" .. start .. after, "(" .. start .. BEYOND, "LIMIT", "0", ARGV[2])
  local last = page[ARGV[2] + 0]
  local answered = { last and string.sub(last, START + 1) or "" }
  for _, member in ipairs(page) do
    local event = oldest(events, index, string.sub(member, WAITER + 1))
    if event then
      answered[#answered + 1], answered[#answered + 2] = string.sub(member, START + 1, WAITER), event
    end
  end
  return answered
end

---@param at integer Where it begins in ARGV.
---@return any
local function perform(at)
  local action, consumer, key, first, second, third = unpack(ARGV, at, at + 5)
  local events, waiters = ledger.prefix .. "events:" .. consumer .. ":" .. key, ledger.prefix .. "waiters:" .. consumer
  local start = string.sub(key, 1, START)
  if action == "offer" then
    return offer(events, call("HGET", events, "") or "", waiters, start, first)
  elseif action == "add" then
    local outcome, index = add(events, first, second, third)
    if outcome == "full" then
      return outcome
    end
    ledger.count((outcome == "added" and "done:" or "duplicate:") .. consumer .. ".events", 1)
    return offer(events, index, waiters, start, "")
  end
  local index = second ~= "" and call("HGET", events, "")
  local event = index and oldest(events, index, second)
  if action == "leave" then
    call("ZREMRANGEBYLEX", waiters, "[" .. start .. first, "(" .. start .. first .. "\255")
  elseif not event then
    ledger.write("ZADD", waiters, "0", start .. first .. second)
  end
  return event or 0
end

local reply = {}
for at = 3, #ARGV, 6 do
  reply[#reply + 1] = perform(at)
end
return reply
