-- What an operator does with failure records: select them, read one whole, replay and discard.
-- Everything here raises if Redis stays away.

local Headers = require "moonpost.message.headers"
local content = require "moonpost.message.body"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local outgoing = require "moonpost.message.outgoing"
local text = require "moonpost.text"

local json = native.json

---A failure record with its message. `on_failed` and `on_recovered` get one.
---@class moonpost.Failure: moonpost.FailureRecord
---@field body? string The exact bytes. A record of stage `write` has no message.
---@field data? any The JSON in the body, if there is any.
---@field headers table<string, any>
---@field properties moonpost.Properties
---@field attempts integer
---@field errors moonpost.AttemptError[]
---@field steps table<string, any> Each finished step's result.

---@class moonpost.FailureFilter: moonpost.FailureQuery
---@field consumer? string A consumer, or a route.
---@field error? string Text that the error holds, in any case.

local triage = {}

---@param worker moonpost.Worker
---@param record moonpost.FailureRecord
---@param deadline? number
---@return moonpost.Failure
function triage.detail(worker, record, deadline)
  local notice = worker.failures:notice(record.ref, deadline)
  local failure = {}
  for key, value in pairs(record) do
    failure[key] = value
  end
  failure.properties = Headers.visible(notice and native.amqp.decode_properties(notice.properties, false, 255))
  notice = notice or {} --[[@as table]]
  failure.headers, failure.attempts, failure.steps = failure.properties.headers, notice.attempts or 0, {}
  failure.errors = json.array(notice.errors or {})
  for name, result in pairs(notice.steps or {}) do
    failure.steps[name] = json.decode(tostring(result), 255)
  end
  if notice.body and not notice.hollow then
    failure.body, failure.data = notice.body, content.decode(notice.body, notice.properties, worker.app.limits)
  end
  return failure
end

---@param record moonpost.FailureRecord
---@param filter moonpost.FailureFilter
---@return boolean
function triage.matches(record, filter)
  local status = not filter.statuses
  for _, wanted in ipairs(filter.statuses or {}) do
    status = status or wanted == record.status
  end
  return status
    and (not filter.consumer or filter.consumer == (record.consumer or record.route))
    and (not filter.since or record.failed_at >= filter.since)
    and (not filter.error or record.error:lower():find(filter.error:lower(), 1, true) ~= nil)
end

---Goes through the records that match, newest first, a page at a time. One that fails again meanwhile is not met twice.
---@param worker moonpost.Worker
---@param filter moonpost.FailureFilter
---@return fun(): moonpost.FailureRecord[]? pages
function triage.pages(worker, filter)
  local query = { statuses = filter.statuses, cause = filter.cause, since = filter.since, cursor = filter.cursor }
  local finished = false
  return function()
    if finished then
      return nil
    end
    local matching, records, cursor = {}, worker.failures:page(query, nil, worker:deadline())
    query.cursor, finished = cursor, not cursor
    for _, record in ipairs(records) do
      matching[#matching + 1] = triage.matches(record, filter) and record or nil
    end
    return matching
  end
end

---@param worker moonpost.Worker
---@param record moonpost.FailureRecord
---@param step? "happened"|"rerun"
---@return moonpost.Envelope?
---@return string? reason
local function next_round(worker, record, step)
  if record.status == "success" then
    return nil, "it has already succeeded"
  elseif record.stage == "write" then
    return nil, "its message is committed, so a refused write can only be discarded"
  elseif record.uncertain and not step then
    return nil,
      ("step %s is uncertain: say whether it happened, or should run again"):format(text.quote(record.uncertain))
  end
  local notice = worker.failures:notice(record.ref, worker:deadline())
  if not (notice and (record.consumer or record.route)) then
    return nil, "its message is damaged, so it can only be discarded"
  elseif record.consumer then
    local spec = worker.app.consumers[record.consumer]
    if not spec then
      return nil, ("the app has no consumer %s"):format(text.quote(record.consumer))
    end
    local message = {
      id = notice.message_id,
      routing_key = record.routing_key or "",
      properties = notice.properties,
      body = notice.body,
    }
    message.round, message.replay_of = record.round + 1, record.ref
    return Headers.copy(message, spec.queue)
  end
  local route, hollow = worker.app.routes[record.route], notice.hollow
  if not route or (hollow and not route.resend) then
    return nil, ("the app has no route %s%s"):format(text.quote(record.route), route and " with a `resend` hook" or "")
  end
  local envelope = outgoing.again(worker, worker.app, route, record.id, notice.properties, notice.body)
  envelope.round, envelope.hollow = record.round + 1, hollow
  envelope.failure = (record.stage == "publish" or not envelope.check) and record.ref or nil
  return envelope
end

---Sends a record's message again: to its consumer alone with fresh attempts, or anew on its route.
---@param worker moonpost.Worker
---@param record moonpost.FailureRecord
---@param step? "happened"|"rerun" What to take an uncertain step for.
---@param dry_run? boolean
---@return true?
---@return moonpost.Error? err Why this record cannot be replayed.
function triage.replay(worker, record, step, dry_run)
  local envelope, reason = next_round(worker, record, step)
  if not envelope then
    return nil, errors.new("invalid", tostring(reason))
  elseif dry_run then
    return true
  end
  envelope.at, envelope.delay = worker.host.time(), not worker.publisher:await_room() and 0 or nil
  if not worker.failures:replay(record, envelope, step, worker:deadline()) then
    return nil, errors.new("conflict", "it has changed meanwhile")
  end
  worker.producer:hand_on { envelope }
  return true
end

---@param worker moonpost.Worker
---@param record moonpost.FailureRecord
---@param dry_run? boolean
---@return true?
---@return moonpost.Error?
function triage.discard(worker, record, dry_run)
  if not (dry_run or worker.failures:discard(record, worker:deadline())) then
    return nil, errors.new("conflict", "it has changed meanwhile")
  end
  return true
end

---A record or a whole failure as JSON shows it. A body that is not UTF-8 comes as `body_base64` instead.
---@param failure moonpost.FailureRecord|moonpost.Failure
---@return table
function triage.printable(failure)
  local body, data = failure.body, failure.data
  failure.body, failure.data = nil, nil
  local shown = text.printable(failure)
  failure.body, failure.data = body, data
  shown.consumer, shown.data = shown.consumer or json.null, data
  if body then
    shown[utf8.len(body) and "body" or "body_base64"] = utf8.len(body) and body or native.base64(body)
  end
  return shown
end

return triage
