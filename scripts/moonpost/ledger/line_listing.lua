-- Reads lines and deferred messages for operators, and changes nothing. Each call raises if Redis stays away.

local errors = require "moonpost.errors"

local SEARCH_STRETCH = 2000

---@class moonpost.StoredLine
---@field key string
---@field length integer With the messages that are running.
---@field holder? string The digest of the message that has failed and holds the key.

---@class moonpost.StoredLines
---@field parked integer
---@field bytes integer
---@field keys integer
---@field held_keys integer
---@field starts string[] How the records that are likely the oldest begin.
---@field lines moonpost.StoredLine[] Held ones first, and then the longest.

local listing = {}

---@param ledger moonpost.Ledger
---@param deadline number
---@return string[] owners Those that have ever had lines.
function listing.owners(ledger, deadline)
  local owners = errors.check(ledger:send({ "SMEMBERS", ledger:prefix(0) .. "lines" }, deadline))
  table.sort(owners)
  return owners
end

---@param a moonpost.StoredLine
---@param b moonpost.StoredLine
---@return boolean
local function more_urgent(a, b)
  if (a.holder == nil) ~= (b.holder == nil) then
    return a.holder ~= nil
  end
  return a.length > b.length or (a.length == b.length and a.key < b.key)
end

---@param lines moonpost.Lines
---@param owner string
---@param wanted integer|string How many lines; or one key, whose partition alone is then counted.
---@param deadline number
---@return moonpost.StoredLines
function listing.read(lines, owner, wanted, deadline)
  local ledger, key = lines.ledger, type(wanted) == "string" and wanted or nil
  local most = key and 1 or wanted --[[@as integer]]
  local found = { parked = 0, bytes = 0, keys = 0, held_keys = 0, starts = {}, lines = {} }
  for partition = key and lines:partition(key) or 0, key and lines:partition(key) or ledger.partitions - 1 do
    local reply = errors.check(ledger:send(ledger:command("lines_show", partition, owner, most, key), deadline))
    for index, name in ipairs { "parked", "bytes", "keys", "held_keys" } do
      found[name] = found[name] + reply[index]
    end
    table.move(reply[5], 1, #reply[5], #found.starts + 1, found.starts)
    for _, line in ipairs(reply[6]) do
      table.insert(found.lines, { key = line[1], length = line[2], holder = line[3]:match "^.............." })
    end
  end
  table.sort(found.lines, more_urgent)
  found.lines = table.move(found.lines, 1, most, 1, {})
  return found
end

---No index leads from a message to its key, since every parked message would pay for it.
---@param ledger moonpost.Ledger
---@param owner string
---@param prefix string How the message's name begins.
---@param stop_at number When to give up the search.
---@param deadline number
---@return { key: string, record: string }[] found
---@return boolean complete
function listing.search(ledger, owner, prefix, stop_at, deadline)
  local found, pattern = {}, prefix:gsub("[][*?\\]", "\\%0") .. "*"
  for partition = 0, ledger.partitions - 1 do
    local records, cursor = ("%slines:%s:records"):format(ledger:prefix(partition), owner), "0"
    repeat
      local page =
        errors.check(ledger:send({ "HSCAN", records, cursor, "MATCH", pattern, "COUNT", SEARCH_STRETCH }, deadline))
      for at = 1, #page[2], 2 do
        found[#found + 1] = { key = page[2][at]:sub(15), record = page[2][at + 1] }
      end
      cursor = page[1]
      if cursor ~= "0" and ledger.loop.now() > stop_at then
        return found, false
      end
    until cursor == "0"
  end
  return found, true
end

---@param ledger moonpost.Ledger
---@param consumer string
---@param most integer
---@param deadline number
---@return integer count Messages that have deferred, and are neither done nor failed.
---@return { digest: string, since: number }[] oldest By their first deferral.
function listing.deferred(ledger, consumer, most, deadline)
  local count, found = 0, {}
  for partition = 0, ledger.partitions - 1 do
    local index = ledger:prefix(partition) .. "deferred:" .. consumer
    local size = errors.check(ledger:send({ "ZCARD", index }, deadline))
    local first = size > 0 and errors.check(ledger:send({ "ZRANGE", index, 0, most - 1, "WITHSCORES" }, deadline)) or {}
    for at = 1, #first, 2 do
      found[#found + 1] = { digest = first[at], since = tonumber(first[at + 1]) / 1000 }
    end
    count = count + size
  end
  table.sort(found, function(a, b)
    return a.since < b.since
  end)
  return count, table.move(found, 1, most, 1, {})
end

return listing
