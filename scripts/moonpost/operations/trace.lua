-- Gathers what the ledger knows of one message id. A message that only stands in a queue leaves no trace.

local Claims = require "moonpost.ledger.claims"
local Headers = require "moonpost.message.headers"
local Notice = require "moonpost.message.notice"
local Pool = require "moonpost.async.pool"
local Raised = require "moonpost.message.raised"
local Receipts = require "moonpost.ledger.receipts"
local app = require "moonpost.app"
local errors = require "moonpost.errors"
local identities = require "moonpost.operations.identities"
local identity = require "moonpost.message.identity"
local journal = require "moonpost.operations.journal"
local json = require("moonpost.native").json
local keyed = require "moonpost.operations.keys"
local listing = require "moonpost.ledger.outbox_listing"
local text = require "moonpost.text"

local SEARCH_SECONDS = 2

---@class moonpost.ConsumerTrace
---@field consumer string
---@field routing_key? string Absent where the consumer's `id` function gives the identity.
---@field status "done"|"running"|"retrying"|"deferred"|"parked"|"waiting"|"lost"|"failed"|"replaying"
---@field attempts integer That have failed in this round. The ledger forgets them, and the steps, at the commit.
---@field round integer
---@field retry_in? number Seconds.
---@field errors moonpost.AttemptError[]
---@field steps table<string, any>
---@field step_order string[]
---@field uncertain? string
---@field stack string[] Of the error with which it has failed for good, as is the release.
---@field release? string
---@field journal? moonpost.ShownEntry[] If it has waited, or has something to undo.
---@field wait? moonpost.ShownEntry The one that it is at. Without it, the status "waiting" means: for a worker.
---@field undoing? string Why it is being undone.
---@field maybe_undone? boolean It is done, but its consumer has also undone or cancelled messages, which leave the same mark.
---@field line? moonpost.Line That of its key, while it is in it.
---@field deferred? { count: integer, age: number, reason: string }

---@class moonpost.Trace
---@field id string
---@field known boolean
---@field outbox { route: string?, queue: string?, delayed: boolean, due_at: number, attempts: integer, line: moonpost.Line? }[]
---@field outbox_complete boolean False if the outbox, or the lines of keys, were too large to search whole.
---@field consumers moonpost.ConsumerTrace[]
---@field pending { consumer: string, routing_key: string }[] Those that are bound to it too, and have no trace of it.
---@field receipts { route: string, received: string[], missing: string[] }[]
---@field failures moonpost.FailureRecord[]
---@field timeline { at: number, event: string, consumer: string?, route: string?, detail: string?, worker: string, trace_id: string? }[]
---@field trace_ids string[] Of the OpenTelemetry traces that its outbox records, failure records and timeline name.

local trace = {}

---@param state moonpost.ClaimState
---@param record? moonpost.FailureRecord
---@param parked boolean
---@return string
local function status_of(state, record, parked)
  if state.done or state.lease > 0 then
    return state.done and "done" or "running"
  elseif state.waiting then
    return "waiting"
  elseif record and record.status == "failed" then
    return "failed"
  elseif state.lost then
    return "lost"
  elseif state.retry_in > 0 then
    return state.deferring and "deferred" or "retrying"
  end
  return record and record.status == "replaying" and "replaying" or parked and "parked" or "waiting"
end

---@param worker moonpost.Worker
---@param consumer string
---@param digest string
---@return true? undoes Whether any message of this one's consumer and partition has ended other than by success.
local function undoes(worker, consumer, digest)
  local ledger = worker.ledger
  local totals = ledger:prefix(ledger:partition(digest)) .. "totals"
  local command = { "HMGET", totals, "undone:" .. consumer, "cancelled:" .. consumer }
  local counts = errors.check(ledger:send(command, worker:deadline()))
  return (tonumber(counts[1]) or tonumber(counts[2])) and true
end

---@param worker moonpost.Worker
---@param id string
---@param records moonpost.FailureRecord[]
---@param given? string
---@param has_lines table<string, true>
---@return moonpost.ConsumerTrace[]
---@return boolean complete Whether the lines of keys were searched whole.
local function consumers_of(worker, id, records, given, has_lines)
  local found = json.array {}
  local stop_at, complete = worker.loop.now() + SEARCH_SECONDS, true
  for _, candidate in ipairs(identities(worker.app, id, records, given)) do
    local name, digest = candidate.consumer, candidate.digest
    local state, record = errors.check(Claims.inspect(worker.ledger, name, digest, worker:deadline())), nil
    for _, one in ipairs(records) do
      record = one.ref == worker.failures.ref(name, digest) and one or record
    end
    local places, whole = {}, true
    if has_lines[name] and not state.done then
      places, whole = keyed.find(worker, name, digest, stop_at)
    end
    local line = places[1] and places[1].line
    complete = complete and (whole or line ~= nil)
    if state.done or state.known or line then
      local entry = {
        consumer = name,
        routing_key = candidate.routing_key,
        status = status_of(state, record, line ~= nil),
        steps = {},
        line = line,
        maybe_undone = state.done and undoes(worker, name, digest) or nil,
      }
      local deferred = state.deferred
      entry.deferred = deferred
        and { count = deferred.count, age = worker.host.time() - deferred.since, reason = deferred.reason }
      entry.attempts, entry.round, entry.errors = state.attempts, state.round, json.array(state.errors)
      entry.retry_in, entry.uncertain = state.retry_in > 0 and state.retry_in or nil, state.uncertain
      entry.journal, entry.undoing = journal.of(state, worker.host.time()), state.undoing
      entry.wait = state.waiting and entry.journal[state.waits[state.wait.name]] or nil
      local raised = Raised.read(state.raised)
      entry.stack, entry.release = raised.stack, raised.release
      for step, result in pairs(state.steps) do
        entry.steps[step] = json.decode(result, 255)
      end
      entry.step_order, found[#found + 1] = Notice.step_order(entry.steps, state.step_places), entry
    end
  end
  return found, complete
end

---A consumer with an `id` function knows the message by another id, so nothing can be said of it.
---@param spec moonpost.AppSpec
---@param found moonpost.ConsumerTrace[]
---@return { consumer: string, routing_key: string }[]
local function pending_of(spec, found)
  local pending, seen = json.array {}, {}
  for _, entry in ipairs(found) do
    seen[entry.consumer] = true
  end
  for _, entry in ipairs(found) do
    local exchange, key = spec.consumers[entry.consumer].exchange, entry.routing_key
    local published = key and exchange and key ~= spec.consumers[entry.consumer].queue
    for _, other in ipairs(published and app.audience(spec, { exchange = exchange, routing_key = key }) or {}) do
      if not (seen[other.name] or other.id) then
        pending[#pending + 1], seen[other.name] = { consumer = other.name, routing_key = key }, true
      end
    end
  end
  return pending
end

---@param worker moonpost.Worker
---@param id string
---@return table[]
local function receipts_of(worker, id)
  local found = json.array {}
  for _, name in ipairs(text.keys(worker.app.routes)) do
    local expect = worker.app.routes[name].expect
    local received = expect and Receipts.list(worker.ledger, identity.of(name, id), worker:deadline()) or {}
    local missing, seen = json.array {}, {}
    for _, consumer in ipairs(received) do
      seen[consumer] = true
    end
    for _, consumer in ipairs(expect or {}) do
      missing[#missing + 1] = not seen[consumer] and consumer or nil
    end
    found[#found + 1] = received[1] and { route = name, received = json.array(received), missing = missing } or nil
  end
  return found
end

---@param worker moonpost.Worker
---@param seen moonpost.Trace
---@param waiting { envelope: moonpost.Envelope }[]
---@return string[]
local function trace_ids(worker, seen, waiting)
  local found = {}
  for _, record in ipairs(waiting) do
    found[Headers.trace_id(record.envelope.properties) or false] = true
  end
  for _, record in ipairs(seen.failures) do
    local notice = worker.failures:notice(record.ref, "notice", worker:deadline())
    found[notice and Headers.trace_id(notice.properties) or false] = true
  end
  for _, event in ipairs(seen.timeline) do
    found[event.trace_id or false] = true
  end
  found[false] = nil
  return json.array(text.keys(found))
end

---Raises if Redis stays away. The result can be written as JSON.
---@param worker moonpost.Worker
---@param id string
---@param routing_key? string For a message from another sender, on a key that app.lua only has a pattern for.
---@return moonpost.Trace
function trace.read(worker, id, routing_key)
  if #(routing_key or "") > 255 then
    errors.raise("invalid", "a routing key has at most 255 bytes")
  end
  local complete
  local records, waiting, has_lines, timeline = Pool.all(worker.loop, function()
    return worker.failures:find(id, worker:deadline())
  end, function()
    local found
    found, complete = listing.search(worker.ledger, id, SEARCH_SECONDS, worker:deadline() + SEARCH_SECONDS)
    return found
  end, function()
    return keyed.owners(worker)
  end, function()
    return worker.timeline:read(id, worker:deadline())
  end)
  local sends, sends_complete = {}, true
  if has_lines[worker.lines.SENDS] then
    sends, sends_complete = keyed.find_sends(worker, id, worker.loop.now() + SEARCH_SECONDS)
  end
  local consumers, lines_complete = consumers_of(worker, id, records, routing_key, has_lines)
  local seen = {
    id = id,
    outbox = json.array {},
    outbox_complete = complete and sends_complete and lines_complete,
    consumers = consumers,
    pending = pending_of(worker.app, consumers),
    receipts = receipts_of(worker, id),
    failures = json.array(records),
    timeline = timeline,
  }
  for index, record in ipairs(waiting) do
    local envelope = record.envelope
    seen.outbox[index] = {
      route = envelope.route,
      queue = not envelope.route and envelope.routing_key or nil,
      delayed = record.delayed,
      due_at = record.due_at,
      attempts = envelope.attempts,
    }
  end
  table.move(sends, 1, #sends, #seen.outbox + 1, seen.outbox)
  seen.trace_ids = trace_ids(worker, seen, waiting)
  seen.known = (seen.outbox[1] or records[1] or seen.consumers[1] or seen.receipts[1] or seen.timeline[1]) ~= nil
  return text.printable(seen)
end

return trace
