-- What waits for a key, and what defers: for `status`, `trace`, `doctor`, `moonpost keys` and the HTTP side.

local Claims = require "moonpost.ledger.claims"
local Envelope = require "moonpost.message.envelope"
local Failures = require "moonpost.ledger.failures"
local Lines = require "moonpost.ledger.lines"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local listing = require "moonpost.ledger.line_listing"
local native = require "moonpost.native"
local text = require "moonpost.text"

local OVERVIEW_ROWS, LONG_DEFERRAL_SECONDS = 5, 86400

---@class moonpost.Line
---@field key string Empty for the messages that have none.
---@field length integer With the messages that are running.
---@field held_by? { ref: string, id: string?, error: string?, failed_at: number? } Only `ref` until it is stored.
---@field release? string The API's address that lets it go on.

---@class moonpost.OwnerLines
---@field consumer? string Absent for sends with a key.
---@field removed? boolean The app no longer has this consumer, so nothing takes these.
---@field parked integer
---@field bytes integer
---@field keys integer
---@field held_keys integer
---@field age? number For sends: the seconds that one of the oldest has waited.
---@field lines moonpost.Line[] Held ones first, and then the longest.

---@class moonpost.Deferred
---@field consumer string
---@field id string
---@field count integer
---@field age number Seconds since its first deferral.
---@field reason string

local keys = {}

---@param worker moonpost.Worker
---@param owner string
---@param stored moonpost.StoredLine
---@param deadline number
---@return moonpost.Line
local function line_of(worker, owner, stored, deadline)
  local line = { key = text.utf8(stored.key), length = stored.length }
  if stored.holder then
    local ref = Failures.ref(owner, stored.holder)
    local record = worker.failures:get(ref, deadline) or {}
    line.held_by = text.printable { ref = ref, id = record.id, error = record.error, failed_at = record.failed_at }
    line.release = ("api/keys/release?consumer=%s&key=%s&holder=%s"):format(
      native.url_encode(owner),
      native.url_encode(stored.key),
      native.hex(stored.holder)
    )
  end
  return line
end

---@param worker moonpost.Worker
---@param owner string
---@param wanted integer|string
---@param deadline number
---@return moonpost.OwnerLines?
local function lines_of(worker, owner, wanted, deadline)
  local stored, of_sends = listing.read(worker.lines, owner, wanted, deadline), owner == Lines.SENDS
  local found = { parked = stored.parked, bytes = stored.bytes, keys = stored.keys, held_keys = stored.held_keys }
  found.consumer, found.removed = not of_sends and owner or nil, not (of_sends or worker.app.consumers[owner]) or nil
  found.lines = json.array {}
  for index, line in ipairs(stored.lines) do
    found.lines[index] = line_of(worker, owner, line, deadline)
  end
  for _, start in ipairs(of_sends and stored.starts or {}) do
    local since = #start == 8 and string.unpack(">I6", start, 3) / 1000
    found.age = since and math.max(found.age or 0, worker.host.time() - since) or found.age
  end
  return found.lines[1] and found or nil
end

---@param worker moonpost.Worker
---@param most integer Lines of each.
---@param deadline number
---@param only? string A consumer.
---@return moonpost.OwnerLines[] owners Those that have something parked.
function keys.lines(worker, most, deadline, only)
  local found = json.array {}
  for _, owner in ipairs(only and { only } or listing.owners(worker.ledger, deadline)) do
    found[#found + 1] = lines_of(worker, owner, most, deadline)
  end
  return found
end

---@param worker moonpost.Worker
---@param consumer string
---@param most integer
---@param deadline number
---@return moonpost.Deferred[] oldest
---@return integer count
function keys.deferred(worker, consumer, most, deadline)
  local found, count, oldest = json.array {}, listing.deferred(worker.ledger, consumer, most, deadline)
  for _, one in ipairs(oldest) do
    local state = errors.check(Claims.inspect(worker.ledger, consumer, one.digest, deadline))
    local deferred = state.deferred
    found[#found + 1] = deferred
      and text.printable {
        consumer = consumer,
        id = state.id,
        count = deferred.count,
        age = math.max(0, worker.host.time() - deferred.since),
        reason = deferred.reason,
      }
  end
  return found, count
end

---@param worker moonpost.Worker
---@param most integer Lines, and deferred messages, of each consumer.
---@param only? string A consumer, which the app need not have any more.
---@return { lines: moonpost.OwnerLines[], deferred: moonpost.Deferred[] }
function keys.list(worker, most, only)
  local seen = { lines = keys.lines(worker, most, worker:deadline(), only), deferred = json.array {} }
  if only and not (seen.lines[1] or worker.app.consumers[only]) then
    errors.raise("missing", "unknown consumer %s (%s)", text.quote(only), text.suggest(only, worker.app.consumers))
  end
  for _, name in ipairs(only and { only } or text.keys(worker.app.consumers)) do
    local oldest = keys.deferred(worker, name, most, worker:deadline())
    table.move(oldest, 1, #oldest, #seen.deferred + 1, seen.deferred)
  end
  return seen
end

---Lets a held key go on. Raises if no failure holds it.
---@param worker moonpost.Worker
---@param consumer string
---@param key string
---@param holder? string Only if the message of this digest still holds it.
function keys.release(worker, consumer, key, holder)
  if not worker.lines:release(consumer, key, holder, worker:deadline()) then
    if holder then
      errors.raise("missing", "that failure no longer holds key %s", text.quote(key))
    end
    local consumers = worker.app.consumers
    local hint = consumers[consumer] and "see `moonpost keys list`" or text.suggest(consumer, consumers)
    errors.raise("missing", "no failure holds key %s of consumer %s (%s)", text.quote(key), text.quote(consumer), hint)
  end
end

---Reads what the overview says of keys. Raises if Redis stays away.
---@param worker moonpost.Worker
---@param status moonpost.Overview With its `outbox` and `workers`. It gets `lines` and `deferred`.
---@param totals table<string, moonpost.ConsumerCounts>
---@param deadline number
---@return table<string, table> fields Those of each consumer's status.
function keys.add_to(worker, status, totals, deadline)
  local fields, outbox = {}, assert(status.outbox)
  status.lines, status.deferred, outbox.keyed = keys.lines(worker, OVERVIEW_ROWS, deadline), json.array {}, 0
  for _, name in ipairs(text.keys(worker.app.consumers)) do
    local own = { parked = 0, held_keys = 0, deferred = 0, full = false }
    if (totals[name] or {}).deferrals then
      local oldest
      oldest, own.deferred = keys.deferred(worker, name, OVERVIEW_ROWS, deadline)
      own.deferred_age = oldest[1] and oldest[1].age
      table.move(oldest, 1, #oldest, #status.deferred + 1, status.deferred)
    end
    for _, report in ipairs(status.workers) do
      local told = report.consumers[name]
      if told then
        own.full = own.full or told.full == true
        own.unread = own.unread ~= false and told.standing_by == true and told.waiting ~= "paused"
      end
    end
    fields[name] = own
  end
  for _, owner in ipairs(status.lines) do
    local own = fields[owner.consumer]
    if own then
      own.parked, own.held_keys, own.longest_line = owner.parked, owner.held_keys, 0
      for _, line in ipairs(owner.lines) do
        own.longest_line = math.max(own.longest_line, line.length)
      end
    elseif not owner.consumer then
      outbox.age = math.max(outbox.records > 0 and outbox.age or 0, owner.age or 0)
      outbox.keyed, outbox.records = owner.parked, outbox.records + owner.parked
    end
  end
  return fields
end

---@param worker moonpost.Worker
---@return table<string, true> owners Those that have ever had lines.
function keys.owners(worker)
  local owners = {}
  for _, owner in ipairs(listing.owners(worker.ledger, worker:deadline())) do
    owners[owner] = true
  end
  return owners
end

---@param worker moonpost.Worker
---@param owner string
---@param prefix string
---@param stop_at number
---@return { line: moonpost.Line, record: string }[] places Where a message of such a name is parked.
---@return boolean complete
function keys.find(worker, owner, prefix, stop_at)
  local found, complete = listing.search(worker.ledger, owner, prefix, stop_at, worker:deadline())
  local places = {}
  for _, one in ipairs(found) do
    local around = lines_of(worker, owner, one.key, worker:deadline())
    places[#places + 1] = around and { line = around.lines[1], record = one.record }
  end
  return places, complete
end

---@param worker moonpost.Worker
---@param id string
---@param stop_at number
---@return table[] sends Those of this id that wait in a key's line, as entries of a trace's `outbox`.
---@return boolean complete
function keys.find_sends(worker, id, stop_at)
  local sends, places, complete = {}, keys.find(worker, Lines.SENDS, Lines.send_prefix(id), stop_at)
  for _, place in ipairs(places) do
    local envelope = Envelope.read(place.record)
    sends[#sends + 1] = envelope
        and envelope.id == id
        and {
          route = envelope.route,
          delayed = false,
          due_at = envelope.at,
          attempts = envelope.attempts,
          line = place.line,
        }
      or nil
  end
  return sends, complete
end

---@param add fun(level: string, check: string, title: string, message: string, advice: string)
---@param seen moonpost.Overview
function keys.troubles(add, seen)
  for _, consumer in ipairs(seen.consumers) do
    local name = consumer.name
    if consumer.full then
      local message = "consumer %s has %d messages parked, which is its `max_parked`, so every key waits in the queue"
      local advice = "see `moonpost keys list` for what holds them, or raise `max_parked`"
      add("warn", "keys", name .. " has reached max_parked", message:format(name, consumer.parked), advice)
    elseif consumer.unread then
      local message = ("consumer %s is ordered, and waits to be the only reader of queue %s"):format(
        name,
        consumer.queue
      )
      local advice = "stop whatever else consumes that queue; a frozen worker loses it with its heartbeat"
      add("warn", "keys", "No worker reads the queue of " .. name, message, advice)
    end
    if (consumer.deferred_age or 0) > LONG_DEFERRAL_SECONDS then
      local message = ("a message of consumer %s has been deferring for over a day"):format(name)
      add("note", "keys", ("A message of %s keeps deferring"):format(name), message, "see `moonpost keys list`")
    end
  end
  for _, owner in ipairs(seen.lines or {}) do
    local name, first = owner.consumer, owner.lines[1]
    if owner.removed then
      local message = ("the app no longer has consumer %s, which has %d messages parked"):format(name, owner.parked)
      local advice = "put a consumer of that name back until they are handled"
      add("warn", "keys", ("The old consumer %s has messages parked"):format(name), message, advice)
    elseif first.held_by then
      local message = "failures hold %d of consumer %s's keys; message %s holds key %s, whose line has %d"
      message = message:format(owner.held_keys, name, text.quote(first.held_by.id), text.quote(first.key), first.length)
      local advice = "replay or discard the failure, or run `moonpost keys release`"
      add("warn", "keys", ("A failure holds a key of %s"):format(name), message, advice)
    end
  end
end

return keys
