-- What an operator does with messages that wait: select them, read one whole, and end its wait. Everything here raises
-- if Redis stays away.

local Failures = require "moonpost.ledger.failures"
local Item = require "moonpost.message.item"
local Workflow = require "moonpost.message.workflow"
local errors = require "moonpost.errors"
local identities = require "moonpost.operations.identities"
local journal = require "moonpost.operations.journal"
local listing = require "moonpost.ledger.wait_listing"
local native = require "moonpost.native"
local text = require "moonpost.text"

local STRETCH = 200
local ENDINGS = { wake = "woken", cancel = "cancelled", undo = "undone" }

---@class moonpost.WaitFilter
---@field consumer? string One that the app need not have any more.
---@field wait? string The wait's name.
---@field event? string
---@field key? string That of the events.
---@field id? string
---@field words? string Text that the id, the wait's name, an event's name or the key holds.
---@field before? number Only waits that began by this time.

---@class moonpost.WaitingMessage: moonpost.StoredWait
---@field id string
---@field routing_key string
---@field item? string Its mark, if it is an item of a gather.

local waiting = {}

---@param worker moonpost.Worker
---@param stored moonpost.StoredWait
---@return moonpost.WaitingMessage
local function named(worker, stored)
  local waiter, delivery = stored, Workflow.delivery(stored.workflow, worker.app.limits.nesting)
  ---@cast waiter moonpost.WaitingMessage
  waiter.id, waiter.routing_key, waiter.item = delivery.name or delivery.id or "", delivery.routing_key, delivery.item
  return waiter
end

---@param waiter moonpost.WaitingMessage
---@param filter moonpost.WaitFilter
---@return boolean
local function matches(waiter, filter)
  local wait = waiter.wait
  local events = "\n" .. table.concat(wait.events or {}, "\n") .. "\n"
  return (filter.consumer or waiter.consumer) == waiter.consumer
    and (filter.id or waiter.id) == waiter.id
    and (filter.wait or wait.name) == wait.name
    and (filter.key or wait.key) == wait.key
    and wait.at <= (filter.before or wait.at)
    and (not filter.event or events:find("\n" .. filter.event .. "\n", 1, true) ~= nil)
    and (
        not filter.words or (waiter.id .. events .. wait.name .. "\n" .. (wait.key or "")):find(filter.words, 1, true)
      )
      ~= nil
end

---@param worker moonpost.Worker
---@param only? string
---@return string[] consumers Those to look under.
local function consumers_of(worker, only)
  local all, known = listing.consumers(worker.ledger, worker:deadline()), worker.app.consumers
  for _, name in ipairs(only and all or {}) do
    if name == only then
      return { only }
    end
  end
  if only and not known[only] then
    errors.raise("missing", "unknown consumer %s (%s)", text.quote(only), text.suggest(only, known))
  end
  return only and {} or all
end

---@class moonpost.WaitScan
---@field cursor? string From which another scan goes on. Nil once there is no more.
---@field scanned integer
---@field package worker moonpost.Worker
---@field package filter moonpost.WaitFilter
---@field package consumers string[] Those that are left.
---@field package place string Within the first of them.
local Scan = {}
Scan.__index = Scan

---A message that waits throughout a scan is met, and seldom twice.
---@param worker moonpost.Worker
---@param filter moonpost.WaitFilter
---@param cursor? string
---@return moonpost.WaitScan
function waiting.scan(worker, filter, cursor)
  local digits, place = (cursor or "-"):match "^(%x*)%-([%x.]*)$"
  if not digits then
    errors.raise("invalid", "the cursor is not one that a page of waiting messages gave")
  end
  local first, left = text.unhex(digits), {}
  for _, name in ipairs(consumers_of(worker, filter.consumer)) do
    left[#left + 1] = name >= first and name or nil
  end
  local self = { worker = worker, filter = filter, consumers = left, place = left[1] == first and place or "" }
  self.scanned, self.cursor = 0, left[1] and (cursor or "-")
  return setmetatable(self, Scan)
end

---Looks at the next stretch, of about `most` messages.
---@param most integer
---@param visit fun(waiter: moonpost.WaitingMessage) Called for those that match.
function Scan:advance(most, visit)
  local worker, filter, consumer = self.worker, self.filter, self.consumers[1]
  local function offer(stored)
    local waiter = named(worker, stored)
    return matches(waiter, filter) and visit(waiter)
  end
  local place, scanned
  if filter.key then
    place, scanned =
      listing.stretch_of_key(worker.workflows, consumer, filter.key, self.place, most, worker:deadline(), offer)
  else
    local words = filter.id or filter.words or filter.wait or filter.event or ""
    place, scanned = listing.stretch(worker.ledger, consumer, words, self.place, most, worker:deadline(), offer)
  end
  if not place then
    table.remove(self.consumers, 1)
  end
  self.place, self.scanned = place or "", self.scanned + scanned
  self.cursor = self.consumers[1] and native.hex(self.consumers[1]) .. "-" .. self.place
end

---Goes through all that match, each once. Only a stretch of them is in memory at a time.
---@param worker moonpost.Worker
---@param filter moonpost.WaitFilter
---@return fun(): moonpost.WaitingMessage?
function waiting.each(worker, filter)
  local scan, found, seen = waiting.scan(worker, filter), {}, {}
  return function()
    while not found[1] and scan.cursor do
      scan:advance(STRETCH, function(waiter)
        -- Half a digest tells them apart, and as a number it takes far less memory.
        local mark = string.unpack("i8", native.digest(waiter.digest .. waiter.consumer))
        found[#found + 1], seen[mark] = not seen[mark] and waiter or nil, true
      end)
    end
    return table.remove(found)
  end
end

---@param worker moonpost.Worker
---@param ref string
---@return moonpost.WaitingMessage?
function waiting.get(worker, ref)
  local consumer, digits = ref:match("^(.+):(" .. ("%x"):rep(28) .. ")$")
  local stored = consumer and listing.get(worker.ledger, consumer, text.unhex(digits), worker:deadline())
  return stored and named(worker, stored)
end

---An id is found at once if app.lua tells its routing key. Otherwise all that wait are searched.
---@param worker moonpost.Worker
---@param id string
---@param filter moonpost.WaitFilter
---@return moonpost.WaitingMessage[]
function waiting.find(worker, id, filter)
  local found, known = {}, false
  for _, candidate in ipairs(identities(worker.app, id, {})) do
    local wanted = (filter.consumer or candidate.consumer) == candidate.consumer
    local stored = wanted and listing.get(worker.ledger, candidate.consumer, candidate.digest, worker:deadline())
    local waiter = stored and named(worker, stored)
    if waiter then
      found[#found + 1], known = matches(waiter, filter) and waiter or nil, true
    end
  end
  for waiter in not known and waiting.each(worker, setmetatable({ id = id }, { __index = filter })) or function() end do
    found[#found + 1] = waiter
  end
  return found
end

---@class moonpost.ShownWaiter
---@field ref string Names this message and no other.
---@field version string Names its present wait.
---@field id string
---@field consumer string
---@field routing_key string
---@field wait moonpost.ShownEntry
---@field undoable boolean One of its finished steps has an undo.
---@field removed? boolean The app no longer has its consumer.
---@field journal? moonpost.ShownEntry[] This and the rest come from `waiting.detail`.
---@field pending? integer A gather's items that have no outcome yet.
---@field body? string Absent if it is in its key's line, or is not UTF-8.
---@field body_base64? string

---@param worker moonpost.Worker
---@param waiter moonpost.WaitingMessage
---@return moonpost.ShownWaiter
function waiting.printable(worker, waiter)
  local shown = { ref = Failures.ref(waiter.consumer, waiter.digest), version = native.hex(waiter.wait.token) }
  shown.id, shown.consumer, shown.routing_key = text.utf8(waiter.id), waiter.consumer, text.utf8(waiter.routing_key)
  shown.wait, shown.undoable = journal.entry(waiter.wait, waiter.ends_at), false
  shown.removed = not worker.app.consumers[waiter.consumer] or nil
  for _, entry in ipairs(waiter.workflow.journal) do
    shown.undoable = shown.undoable or entry.undoable == true
  end
  return shown
end

---@param worker moonpost.Worker
---@param waiter moonpost.WaitingMessage
---@return moonpost.ShownWaiter
function waiting.detail(worker, waiter)
  local shown, ledger, consumer = waiting.printable(worker, waiter), worker.ledger, waiter.consumer
  shown.journal = native.json.array {}
  for index, entry in ipairs(waiter.workflow.journal) do
    shown.journal[index] = entry == waiter.wait and shown.wait or journal.entry(entry)
  end
  shown.pending = waiter.wait.count
    and worker.workflows.gathers:pending(consumer, waiter.digest, waiter.wait, worker:deadline())
  local whole = not waiter.workflow.line and listing.whole(ledger, consumer, waiter.digest, worker:deadline())
  local body = whole and Workflow.delivery(whole, worker.app.limits.nesting).body
  if body then
    shown[utf8.len(body) and "body" or "body_base64"] = utf8.len(body) and body or native.base64(body)
  end
  return shown
end

---@param worker moonpost.Worker
---@return table<string, true> consumers Those that the app or any live worker has.
function waiting.served(worker)
  local served = {}
  for _, holder in ipairs { worker.app, table.unpack(worker.control:workers(worker:deadline())) } do
    for name in pairs(holder.consumers) do
      served[name] = true
    end
  end
  return served
end

---Ends a wait. A worker then goes on with the message, ends it, or calls its undos. No worker would end the message of a
---removed consumer, so a cancel deletes that at once.
---@param worker moonpost.Worker
---@param waiter moonpost.WaitingMessage
---@param action "wake"|"cancel"|"undo"
---@param served table<string, true> From `waiting.served`.
---@param dry_run? boolean
---@return true?
---@return moonpost.Error? err Why not.
function waiting.interrupt(worker, waiter, action, served, dry_run)
  local removed = not served[waiter.consumer]
  if removed and (action ~= "cancel" or waiter.workflow.line) then
    local advice = waiter.workflow.line and "it is in a key's line, so put that back" or "put it back, or only cancel"
    return nil, errors.new("invalid", ("the app no longer has consumer %s (%s)"):format(waiter.consumer, advice))
  elseif dry_run then
    return true
  end
  local ending = removed and "dropped" or ENDINGS[action]
  if not worker.workflows:interrupt(waiter.consumer, waiter.digest, waiter.wait, ending, worker:deadline()) then
    return nil, errors.new("conflict", "its wait has ended meanwhile")
  elseif removed then
    worker.workflows:report(waiter.item, Item.failed "cancelled: an operator has cancelled it")
  end
  return true
end

return waiting
