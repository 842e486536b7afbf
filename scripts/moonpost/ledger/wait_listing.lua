-- Reads and counts the messages that wait, for operators, and changes nothing. Each call raises if Redis stays away.

local Workflow = require "moonpost.message.workflow"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local text = require "moonpost.text"

-- With a stretch of some hundred messages, this keeps each call to a few milliseconds of Redis's time.
local READ_BYTES = 1024 * 1024
-- The due time of a wait that has no end, in Unix milliseconds: see redis/commit.lua.
local NEVER = 9999999999999

---@class moonpost.StoredWait
---@field consumer string
---@field digest string
---@field workflow moonpost.Workflow Without its body.
---@field wait moonpost.JournalEntry
---@field ends_at? number

---@class moonpost.WaitCounts
---@field open integer Those that wait, and those that are to run from their record.
---@field late number Seconds by which the first is past its due time.
---@field late_timeout number The same for the deadlines of waits for an event.
---@field events table<string, integer> How many wait for each list of events, whose names stand apart by spaces.

local listing = {}

---@param ledger moonpost.Ledger
---@param deadline number
---@return string[] consumers Those whose messages have ever waited.
function listing.consumers(ledger, deadline)
  local consumers = errors.check(ledger:send({ "SMEMBERS", ledger:prefix(0) .. "workflows" }, deadline))
  table.sort(consumers)
  return consumers
end

---@param ledger moonpost.Ledger
---@param consumer string
---@param partition integer
---@param words string
---@param which any[] The end of the arguments of redis/waits_list.lua.
---@param deadline number
---@param visit fun(stored: moonpost.StoredWait)
---@return string cursor
---@return integer scanned
local function read(ledger, consumer, partition, words, which, deadline, visit)
  local first
  repeat
    local command = ledger:command("waits_list", partition, consumer, words, READ_BYTES, table.unpack(which))
    local reply = errors.check(ledger:send(command, deadline))
    for _, one in ipairs(reply[4]) do
      local workflow, ends_at = Workflow.read(one[2]), one[3] < NEVER and one[3] / 1000 or nil
      if workflow then
        local wait = workflow.journal[#workflow.journal]
        visit { consumer = consumer, digest = one[1], workflow = workflow, wait = wait, ends_at = ends_at }
      end
    end
    first, which = first or reply, { "", table.unpack(reply[3]) }
  until not which[2]
  return first[1], first[2]
end

---@param ledger moonpost.Ledger
---@param consumer string
---@param digest string
---@param deadline number
---@return moonpost.StoredWait? stored Nil unless it waits.
function listing.get(ledger, consumer, digest, deadline)
  local found
  read(ledger, consumer, ledger:partition(digest), "", { "", digest }, deadline, function(stored)
    found = stored
  end)
  return found
end

---Visits about `most` of a consumer's messages, in no order. No index has them by age, since each would pay for it.
---@param ledger moonpost.Ledger
---@param consumer string
---@param words string Only those whose record has this text outside its body.
---@param place string From the stretch before, or "" for the first.
---@param most integer
---@param deadline number
---@param visit fun(stored: moonpost.StoredWait)
---@return string? place Nil after the last stretch.
---@return integer scanned
function listing.stretch(ledger, consumer, words, place, most, deadline, visit)
  local digits, start = (place == "" and "0.0" or place):match "^(%d%d?%d?%d?)%.(%d+)$"
  local partition = math.tointeger(tonumber(digits))
  if not (partition and partition < ledger.partitions and #start <= 19) then
    errors.raise("invalid", "the cursor is not one that a page of waiting messages gave")
  end
  ---@cast partition integer
  local cursor, scanned = read(ledger, consumer, partition, words, { start, most }, deadline, visit)
  partition = partition + (cursor == "0" and 1 or 0)
  return partition < ledger.partitions and partition .. "." .. cursor or nil, scanned
end

---The same for the waiters of one key, which have an index.
---@param workflows moonpost.Workflows
---@param consumer string
---@param key string
---@param place string
---@param most integer
---@param deadline number
---@param visit fun(stored: moonpost.StoredWait)
---@return string? place
---@return integer scanned
function listing.stretch_of_key(workflows, consumer, key, place, most, deadline, visit)
  local waiters = workflows.awaited:waiters(consumer, key, text.unhex(place), most, deadline)
  for _, waiter in ipairs(waiters) do
    local stored = listing.get(workflows.ledger, consumer, waiter.digest, deadline)
    if stored and stored.wait.token == waiter.token then
      visit(stored)
    end
  end
  return waiters[most] and native.hex(waiters[most].digest .. waiters[most].token), #waiters
end

---@param ledger moonpost.Ledger
---@param consumer string
---@param digest string
---@param deadline number
---@return moonpost.Workflow? workflow With its body.
function listing.whole(ledger, consumer, digest, deadline)
  local records = ledger:prefix(ledger:partition(digest)) .. "waiting:" .. consumer
  local record, err = ledger:send({ "HGET", records, digest }, deadline)
  errors.check(not err, err)
  return type(record) == "string" and Workflow.read(record) or nil
end

---@param ledger moonpost.Ledger
---@param consumer string
---@param deadline number
---@return moonpost.WaitCounts
function listing.count(ledger, consumer, deadline)
  local counts = { open = 0, late = 0, late_timeout = 0, events = {} }
  for partition = 0, ledger.partitions - 1 do
    local reply = errors.check(ledger:send(ledger:command("waits_count", partition, consumer), deadline))
    counts.open, counts.late = counts.open + reply[1], math.max(counts.late, reply[2] / 1000)
    counts.late_timeout = math.max(counts.late_timeout, reply[3] / 1000)
    for at = 1, #reply[4], 2 do
      counts.events[reply[4][at]] = (counts.events[reply[4][at]] or 0) + reply[4][at + 1]
    end
  end
  return counts
end

return listing
