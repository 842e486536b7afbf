-- `msg:sleep`, `msg:wait`, and what `msg:gather` shares with them.
--
-- A wait that is not in the journal ends the run. What was staged commits with the wait's record, and the message is
-- parked. Once the wait is answered the handler runs again from the top, and the same call returns that answer.

local Headers = require "moonpost.message.headers"
local Workflow = require "moonpost.message.workflow"
local content = require "moonpost.message.body"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local guard = require "moonpost.app.guard"
local native = require "moonpost.native"
local outgoing = require "moonpost.message.outgoing"
local schema = require "moonpost.app.schema"
local steps = require "moonpost.roles.consumer.steps"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local LATEST = 1e10
local check_span = schema.duration("0s", "3650d")
local check_wait = schema.record {
  event = { schema.list(schema.name, true), required = '"paid"' },
  key = { outgoing.key, required = "order.id" },
  timeout = { check_span },
}
local check_time = schema.record {
  at = {
    function(value, path)
      local sound = type(value) == "number" and value >= 0 and value < LATEST
      return sound and value or schema.refuse(path, "%s is not a time in Unix seconds", text.quote(value))
    end,
    required = "os.time() + 60",
  },
}

---@alias moonpost.Stop fun(attempt: moonpost.Attempt, reason: moonpost.Error)

---@class moonpost.Attempt
---@field passed? integer The place in the journal of the latest wait that it has passed.
---@field wait? moonpost.StagedWait The one that has ended it.

---@class moonpost.StagedWait
---@field entry moonpost.JournalEntry
---@field seconds? number Until it ends or times out.
---@field timed boolean There is nothing to open.
---@field journal moonpost.JournalEntry[] From the end of the run on, as is the record.
---@field record string

---What `msg:wait` returns.
---@class moonpost.Event
---@field name string Its name in `awaits`.
---@field id string
---@field routing_key string
---@field data any The JSON in the body, if there is any.
---@field body string
---@field headers table<string, any>

local waits = {}

waits.check_span = check_span

---Refuses a call that could not end the run cleanly.
---@param attempt moonpost.Attempt
---@param method string
function waits.check_place(attempt, method)
  task.waitable()
  local scope = guard.scope()
  local place = attempt.batch and "a batch handler"
    or scope.step_key and "a step"
    or scope.staging and not scope.staging.ended and "msg:transaction"
    or scope.task ~= attempt.task and "a spawned task"
  if place then
    local message = ("%s cannot be called inside %s, since it ends the handler's run"):format(method, place)
    error(errors.new("invalid", message, { permanent = true }), 0)
  end
end

---@param attempt moonpost.Attempt
---@param kind "sleep"|"wait"|"gather"
---@param name any
---@param stop moonpost.Stop
---@return moonpost.JournalEntry? entry If the wait is answered. Otherwise the caller goes on to `waits.begin`.
function waits.recall(attempt, kind, name, stop)
  local history, method = attempt.history, "msg:" .. kind
  waits.check_place(attempt, method)
  steps.reserve(attempt, name, method)
  local place = history and history.waits[name]
  local entry = history and place and history.journal[place]
  if steps.undoing(attempt) and not (entry and Workflow.ending(entry) ~= "undone") then
    stop(attempt, errors.new("undoing", "it is being undone"))
  elseif entry and entry.kind ~= kind then
    local message = ("wait %s was recorded by msg:%s, and is now a %s"):format(text.quote(name), entry.kind, method)
    stop(attempt, errors.new("invalid", message, { permanent = true }))
  elseif entry then
    -- What this run has staged so far was committed when the wait began.
    attempt.staged, attempt.passed = nil, math.max(attempt.passed or 0, place --[[@as integer]])
  end
  return entry or nil
end

---@param attempt moonpost.Attempt
---@param kind "sleep"|"wait"|"gather"
---@param name string
---@return moonpost.JournalEntry
function waits.new_entry(attempt, kind, name)
  local origin = attempt.consumer.needs.origin
  local token = native.digest(origin.ids:token()):sub(1, 4)
  return { kind = kind, name = name, at = origin.host.time(), token = token, tried = attempt.generation.on_trial }
end

---Ends the run, and does not return.
---@param attempt moonpost.Attempt
---@param entry moonpost.JournalEntry
---@param seconds? number
---@param stop moonpost.Stop
function waits.begin(attempt, entry, seconds, stop)
  steps.pin(attempt, stop)
  local timed = entry.kind == "sleep" or entry.count == 0
  attempt.wait =
    { entry = entry, seconds = entry.count == 0 and 0 or seconds, timed = timed, journal = {}, record = "" }
  stop(attempt, errors.new("waiting", "it waits"))
end

---@param attempt moonpost.Attempt
---@param name any
---@param span any
---@param stop moonpost.Stop
function waits.sleep(attempt, name, span, stop)
  local at = type(span) == "table" and check_time(span, "msg:sleep").at
  local seconds = at and math.max(0, at - attempt.consumer.needs.origin.host.time()) or check_span(span, "msg:sleep")
  if not waits.recall(attempt, "sleep", name, stop) then
    waits.begin(attempt, waits.new_entry(attempt, "sleep", name), seconds, stop)
  end
end

---@param attempt moonpost.Attempt
---@param name any
---@param options any
---@param stop moonpost.Stop
---@return moonpost.Event?
function waits.wait(attempt, name, options, stop)
  local entry, app = waits.recall(attempt, "wait", name, stop), attempt.generation.app
  if not entry then
    local wanted = check_wait(options or {}, "msg:wait")
    local awaits = app.consumers[attempt.delivery.consumer].awaits or {}
    for _, event in ipairs(wanted.event[1] and wanted.event or { "" }) do
      if not awaits[event] then
        local advice = text.suggest(event, awaits)
        errors.raise("invalid", "msg:wait: %s is not among the consumer's `awaits` (%s)", text.quote(event), advice)
      end
    end
    entry = waits.new_entry(attempt, "wait", name)
    entry.key, entry.events = wanted.key, wanted.event
    waits.begin(attempt, entry, wanted.timeout, stop)
  end
  local event = Workflow.event(entry)
  return event
    and {
      name = event.name,
      id = event.id,
      routing_key = event.routing_key,
      body = event.body,
      data = content.decode(event.body, event.properties, app.limits),
      headers = Headers.visible(native.amqp.decode_properties(event.properties, false, 255)).headers,
    }
end

---@param attempt moonpost.Attempt
---@return moonpost.JournalEntry? wait Its last recorded one, if this run has not passed that.
function waits.missed(attempt)
  local history = attempt.history
  local last = history and history.wait and history.waits[history.wait.name]
  return last and attempt.passed ~= last and history and history.wait or nil
end

---@param format string
---@param ... any
---@return moonpost.Fault
local function refusal(format, ...)
  return faults.fault(errors.new("invalid", format:format(...), { permanent = true }))
end

---Makes the record of the wait that has ended a run. May wait.
---@param attempt moonpost.Attempt
---@param wait moonpost.StagedWait
---@return moonpost.Fault?
local function write_record(attempt, wait)
  local needs, delivery, history = attempt.consumer.needs, attempt.delivery, attempt.history
  local obstacle = needs.old_worker(delivery.consumer, "msg:" .. wait.entry.kind)
  if obstacle then
    return faults.fault(obstacle)
  end
  wait.journal = steps.journal(attempt)
  table.insert(wait.journal, wait.entry)
  wait.record = Workflow.write(delivery, wait.journal, attempt.ids and attempt.ids.seed or history and history.seed)
  if #wait.record - #delivery.body > steps.MAX_BYTES then
    return refusal(
      "wait %s: the message's steps and events take more than the limit of 8 MiB",
      text.quote(wait.entry.name)
    )
  end
  needs.workflows:announce(delivery.consumer)
end

---Decides whether a run that has ended may commit, and has its wait staged if it has begun one. May wait.
---@param attempt moonpost.Attempt
---@param fault? moonpost.Fault
---@return moonpost.Fault? fault
function waits.conclude(attempt, fault)
  local wait = fault and errors.is(fault.value) and fault.value.code == "waiting" and attempt.wait or nil
  attempt.wait = wait
  local last, missed = attempt.history and attempt.history.wait, not attempt.ending and waits.missed(attempt)
  if fault and (not wait or attempt.steps.doubt) then
    return fault
  elseif missed then
    local message =
      "the handler no longer passes wait %s, at which this message has waited (put that call back, and replay)"
    return refusal(message, text.quote(missed.name))
  end
  fault = wait and write_record(attempt, wait)
  if not fault and (wait or last) then
    local staged = steps.staged(attempt)
    staged.wait, staged.after, staged.bytes =
      wait, last and last.token or "", staged.bytes + (wait and #wait.record or 0)
  end
  return fault
end

return waits
