-- What an operator does with failure records: select them, read one whole, and have roles/failed.lua replay or
-- discard them. Everything here raises if Redis stays away.

local Claims = require "moonpost.ledger.claims"
local Pool = require "moonpost.async.pool"
local edits = require "moonpost.operations.edits"
local errors = require "moonpost.errors"
local journal = require "moonpost.operations.journal"
local native = require "moonpost.native"
local old_workers = require "moonpost.worker.old_workers"
local roles = require "moonpost.worker.roles"
local search = require "moonpost.message.search"
local text = require "moonpost.text"

local json = native.json

---@class moonpost.FailureFilter: moonpost.FailureQuery
---@field consumer? string A consumer, or a route.
---@field error? string Text that the error holds, in any case.

local failures = {}

---@param record moonpost.FailureRecord
---@return string? consumer The one that has a state for it. None has if it is resolved, or no handler has failed on it.
local function state_holder(record)
  return record.stage == "consume" and record.status ~= "success" and record.consumer or nil
end

---@param worker moonpost.Worker
---@param record moonpost.FailureRecord
---@param deadline? number
---@return moonpost.ClaimState?
function failures.state(worker, record, deadline)
  local consumer = state_holder(record)
  return consumer
    and errors.check(Claims.inspect(worker.ledger, consumer, worker.failures.digest(record.ref), deadline))
end

---@param worker moonpost.Worker
---@param record moonpost.FailureRecord
---@param deadline? number
---@return moonpost.Failure
function failures.detail(worker, record, deadline)
  local failure, state = worker.failures:detail(record, worker.app.limits, deadline, state_holder(record))
  failure.journal = state and journal.of(state, worker.host.time())
  return failure
end

---@param record moonpost.FailureRecord
---@param filter moonpost.FailureFilter
---@return boolean
function failures.matches(record, filter)
  local status = not filter.statuses
  for _, wanted in ipairs(filter.statuses or {}) do
    status = status or wanted == record.status
  end
  return status
    and (not filter.consumer or filter.consumer == (record.consumer or record.route))
    and (not filter.since or record.failed_at >= filter.since)
    and (not filter.error or search.holds(record.error, search.fold(filter.error)))
end

---Goes through the records that match, newest first, a page at a time. One that fails again meanwhile is not met twice.
---@param worker moonpost.Worker
---@param filter moonpost.FailureFilter
---@return fun(): moonpost.FailureRecord[]? pages
function failures.pages(worker, filter)
  local query = { statuses = filter.statuses, cause = filter.cause, since = filter.since, cursor = filter.cursor }
  local finished = false
  return function()
    if finished then
      return nil
    end
    local matching, records, cursor = {}, worker.failures:page(query, nil, worker:deadline())
    query.cursor, finished = cursor, not cursor
    for _, record in ipairs(records) do
      matching[#matching + 1] = failures.matches(record, filter) and record or nil
    end
    return matching
  end
end

---A pool for changing many records. A replay has its message in memory, so add it with its record's size.
---@param worker moonpost.Worker
---@param size integer
---@return moonpost.Pool
function failures.pool(worker, size)
  return Pool.new(worker.loop, size, worker.app.limits.held // 8)
end

---@param worker moonpost.Worker
---@param record moonpost.FailureRecord
---@param step? "happened"|"rerun" What to take an uncertain step for.
---@param dry_run? boolean
---@param body? string A corrected one, in place of the message's own.
---@return true?
---@return moonpost.Error? err Why this record cannot be replayed.
function failures.replay(worker, record, step, dry_run, body)
  return roles.failed(worker):replay(record, step, dry_run, body and function(notice)
    return edits.apply(worker.generation, notice, body)
  end)
end

---@param worker moonpost.Worker
---@param record moonpost.FailureRecord
---@param step? "happened"|"rerun"
---@return string? reason
local function undo_refusal(worker, record, step)
  local state, spec = failures.state(worker, record, worker:deadline()), worker.app.consumers[record.consumer]
  -- Whether an uncertain step has an undo is known only to the handler.
  local undoable = record.uncertain ~= nil and step ~= "rerun"
  for _, entry in ipairs(state and state.journal or {}) do
    undoable = undoable or entry.undoable == true
  end
  if record.status == "replaying" then
    return "it is being replayed (wait until it has succeeded or failed again)"
  elseif record.status == "failed" and not undoable then
    return "none of its finished steps has an undo (discard it instead)"
  elseif spec and spec.batch then
    return "a batch handler cannot undo"
  end
  local old = old_workers.any(worker.control:workers(worker:deadline()), "an undo")
  return old and old.message
end

---A replay whose handler starts nothing new, and calls the undos of its finished steps.
---@param worker moonpost.Worker
---@param record moonpost.FailureRecord
---@param step? "happened"|"rerun" An uncertain step is undone only if it happened.
---@param dry_run? boolean
---@return true?
---@return moonpost.Error?
function failures.undo(worker, record, step, dry_run)
  local reason = undo_refusal(worker, record, step)
  if reason then
    return nil, errors.new("invalid", reason)
  end
  return roles.failed(worker):replay(record, step, dry_run, nil, "an operator has had it undone after it failed")
end

---@param worker moonpost.Worker
---@param record moonpost.FailureRecord
---@param dry_run? boolean
---@return true?
---@return moonpost.Error?
function failures.discard(worker, record, dry_run)
  return roles.failed(worker):discard(record, dry_run)
end

---@param whole table With or without a message.
---@return table
local function printable(whole)
  local rest, body = {}, whole.body
  for key, value in pairs(whole) do
    rest[key] = value
  end
  rest.body, rest.data, rest.replacement = nil, nil, nil
  local shown = text.printable(rest)
  shown.data, shown.replacement = whole.data, whole.replacement and printable(whole.replacement)
  if body then
    shown[utf8.len(body) and "body" or "body_base64"] = utf8.len(body) and body or native.base64(body)
  end
  return shown
end

---A record or a whole failure as JSON shows it. A body that is not UTF-8 comes as `body_base64` instead.
---@param failure moonpost.FailureRecord|moonpost.Failure
---@return table
function failures.printable(failure)
  local shown = printable(failure)
  shown.consumer = shown.consumer or json.null
  return shown
end

return failures
