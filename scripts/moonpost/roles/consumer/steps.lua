-- Durable steps: a step that has finished is not run again, and a once step is not run when it may have happened.

local Batch = require "moonpost.async.batch"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local guard = require "moonpost.app.guard"
local native = require "moonpost.native"
local outage = require "moonpost.app.outage"
local schema = require "moonpost.app.schema"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local json = native.json
local MAX_STEPS, MAX_RESULT = 1000, 64 * 1024
local NONE = {}
local check_name = schema.text(1, 100)
local check_options = schema.record { once = { schema.boolean_or "strict" }, undo = { schema.callable } }

---@class moonpost.Steps
---@field used table<string, true>
---@field count integer
---@field unanswered integer Records on their way to the ledger. They get there even if the handler is stopped.
---@field pins? moonpost.Batch Runs in a task of its own, so that a pin is completed even if the handler is stopped.
---@field open table<string, "starting"|"running"> The once steps whose start is recorded.
---@field finished moonpost.JournalEntry[] Those that this run has given to the ledger.
---@field bytes integer Of the results that this run has passed.
---@field undos moonpost.Undo[] Of the steps that it has passed, in order.
---@field doubt? string A once step whose outcome is unknown.

---@alias moonpost.Undo { name: string, undo: function, result: string }
---@alias moonpost.StepAction "start"|"clear"|"finish"|"undo"

local steps = {}

---For all that one message records of its steps and waits.
steps.MAX_BYTES = 8 * 1024 * 1024

---@param attempt moonpost.Attempt
---@return moonpost.Steps
local function steps_of(attempt)
  if not attempt.steps then
    attempt.steps = { used = {}, count = 0, unanswered = 0, open = {}, finished = {}, bytes = 0, undos = {} }
  end
  return attempt.steps
end

---@param attempt moonpost.Attempt
---@param action moonpost.StepAction
---@param name string
---@param value? string
---@param mark? string
---@return any reply
local function record(attempt, action, name, value, mark)
  local state, consumer = steps_of(attempt), attempt.consumer
  local _ <close> = outage.watch(attempt, consumer.needs.ledger.redis.link)
  state.unanswered = state.unanswered + 1
  local reply = consumer.claims:step(attempt.delivery, action, name, value, mark)
  state.unanswered = state.unanswered - 1
  return reply
end

---@param attempt moonpost.Attempt
---@param name string
---@param result string
---@param undoable boolean
---@return string result Another run's, if that was first.
local function record_finish(attempt, name, result, undoable)
  local finished, at = steps_of(attempt).finished, attempt.consumer.needs.origin.host.time()
  local entry = { kind = "step", name = name, result = result, at = at, undoable = undoable or nil }
  finished[#finished + 1] = entry
  local place = (attempt.history and #attempt.history.journal or 0) + #finished
  entry.result = record(attempt, "finish", name, result, place .. (undoable and " 1" or " 0"))
  return entry.result
end

---@param attempt moonpost.Attempt
---@return moonpost.JournalEntry[] journal A new list, with what earlier runs and this one have recorded.
function steps.journal(attempt)
  local earlier, finished = attempt.history and attempt.history.journal or {}, steps_of(attempt).finished
  return table.move(finished, 1, #finished, #earlier + 1, table.move(earlier, 1, #earlier, 1, {}))
end

---@param attempt moonpost.Attempt
---@return moonpost.Undo[]
function steps.undos(attempt)
  return steps_of(attempt).undos
end

---@param attempt moonpost.Attempt
---@return string? reason If the message is being undone.
function steps.undoing(attempt)
  return attempt.undo_reason or attempt.history and attempt.history.undoing
end

---Raises in place of work that is new, since a message that is being undone only retraces what it has done.
---@param attempt moonpost.Attempt
function steps.refuse_if_undoing(attempt)
  if steps.undoing(attempt) then
    errors.raise("undoing", "it is being undone")
  end
end

---@param attempt moonpost.Attempt
---@return moonpost.Staged
function steps.staged(attempt)
  attempt.staged = attempt.staged or { sends = {}, writes = {}, bytes = 0 }
  return attempt.staged
end

---@param attempt moonpost.Attempt
---@param result any
---@return string? encoded
---@return string? reason Why it cannot be kept.
function steps.encode(attempt, result)
  if result == nil then
    return "null"
  end
  local encoded, reason = json.encode(result, attempt.generation.app.limits.nesting)
  reason = reason or (#encoded > MAX_RESULT and "it is larger than 64 KiB" or nil)
  return not reason and encoded or nil, reason
end

---@param encoded string
---@return any
function steps.decode(encoded)
  if encoded ~= "null" then
    return (json.decode(encoded, 255))
  end
end

---@param attempt moonpost.Attempt
---@param name string
---@return string key Shaped like a UUID, which some services insist on.
function steps.key(attempt, name)
  local parts = string.pack("s1s1", attempt.generation.app.name, attempt.delivery.consumer)
    .. attempt.delivery.digest
    .. name
  local digits = native.hex(native.digest(parts) .. native.digest(parts .. "+"))
  return (digits:gsub("^(........)(....)(...)(...)(............).*", "%1-%2-4%3-8%4-%5"))
end

---Records what only the lease's holder may.
---@param attempt moonpost.Attempt
---@param action "start"|"undo"
---@param name string
---@param value? string
---@param stop moonpost.Stop
local function record_as_holder(attempt, action, name, value, stop)
  if record(attempt, action, name, value) ~= 1 then
    stop(attempt, errors.new("interrupted", "its lease has passed to another worker"))
  end
end

---@param attempt moonpost.Attempt
---@param reason string
---@param stop moonpost.Stop
function steps.note_undo(attempt, reason, stop)
  record_as_holder(attempt, "undo", "", reason, stop)
end

---Takes a name for a step, a transaction or a wait.
---@param attempt moonpost.Attempt
---@param name any
---@param method string
function steps.reserve(attempt, name, method)
  local state, staging = steps_of(attempt), guard.scope().staging
  check_name(name, method .. ": the name")
  if staging and not staging.ended then
    errors.raise("invalid", "%s cannot be called inside msg:transaction, which may run again: call it outside", method)
  elseif state.used[name] then
    errors.raise("invalid", "step %s is used twice in one attempt (give each step a name of its own)", text.quote(name))
  elseif state.count >= MAX_STEPS then
    local message = ("a message can have at most %d steps and waits"):format(MAX_STEPS)
    error(errors.new("limit", message, { permanent = true }), 0)
  end
  state.used[name], state.count = true, state.count + 1
end

---@param attempt moonpost.Attempt
---@return moonpost.Batch pins Each entry is woken with whether the message is pinned.
local function pins_of(attempt)
  local state, consumer, delivery = steps_of(attempt), attempt.consumer, attempt.delivery
  state.pins = state.pins
    or Batch.new(consumer.needs.loop, function(entries)
      for _, entry in ipairs(entries) do
        task.wake(entry, delivery.pin or consumer.handoff:pin(delivery, consumer.spec.lease))
      end
    end)
  return state.pins
end

---Without a lasting id a message would come back from a crash as a stranger, and its steps would run again.
---@param attempt moonpost.Attempt
---@param stop moonpost.Stop
function steps.pin(attempt, stop)
  if attempt.delivery.anonymous and not attempt.delivery.name then
    local _ <close> = outage.watch(attempt, attempt.consumer.needs.ledger.redis.link)
    if not pins_of(attempt):call {} then
      stop(attempt, errors.new("interrupted", "the broker has taken it back"))
    end
  end
end

---@param attempts moonpost.Attempt[] They are pinned side by side.
---@param stop moonpost.Stop
function steps.pin_all(attempts, stop)
  for index = 2, #attempts do
    if attempts[index].delivery.anonymous and not attempts[index].delivery.name then
      pins_of(attempts[index]):add {}
    end
  end
  for _, attempt in ipairs(attempts) do
    steps.pin(attempt, stop)
  end
end

---Runs a step, unless it has finished before.
---@param attempt moonpost.Attempt
---@param name string
---@param fn function
---@param options { once: boolean|"strict"?, undo: function? }
---@param stop moonpost.Stop
---@return string result As JSON.
function steps.perform(attempt, name, fn, options, stop)
  local earlier = attempt.history and attempt.history.steps[name]
  if earlier then
    return earlier
  end
  local scope, state, once = guard.scope(), steps_of(attempt), options.once
  local delivery, events = attempt.delivery, attempt.consumer.needs.events
  steps.pin(attempt, stop)
  if once then
    state.open[name] = "starting"
    record_as_holder(attempt, "start", name, nil, stop)
    state.open[name] = "running"
  end

  local outer_key, key = scope.step_key, steps.key(attempt, name)
  scope.step_key, scope.uncertain, scope.server_error = key, nil, nil
  events:emit("step", delivery, name)
  local ok, result, err = xpcall(fn, faults.keep, key)
  events:emit("step_ended", delivery, name)
  scope.step_key = outer_key
  if not ok or result == false or (result == nil and err ~= nil) then
    ---@type any
    local value = not ok and result or err == nil and ("step %s returned false"):format(text.quote(name)) or err
    local unknown = scope.uncertain
      or (errors.is(value) and value.uncertain)
      or (once == "strict" and scope.server_error)
    if once and unknown then
      stop(attempt, errors.new("uncertain", faults.describe(value)))
    elseif once then
      state.open[name] = "starting"
    end
    error(value, 0)
  end
  local encoded, reason = steps.encode(attempt, result)

  -- The step has happened, so it is recorded even if its result cannot be.
  state.open[name] = nil
  local stored = record_finish(attempt, name, encoded or "null", options.undo ~= nil)
  events:emit("step_recorded", delivery, name)
  if reason then
    local message = "the result of step %s cannot be kept as JSON: %s"
    stop(attempt, errors.new("invalid", message:format(text.quote(name), reason), { permanent = true }))
  end
  return stored
end

---@param attempt moonpost.Attempt
---@param name string
---@param fn function
---@param options any
---@param stop moonpost.Stop
---@return any result
function steps.run(attempt, name, fn, options, stop)
  task.waitable()
  schema.callable(fn, "msg:step: the second argument")
  options = options ~= nil and check_options(options, "msg:step: options") or NONE
  steps.reserve(attempt, name, "msg:step")
  local state = steps_of(attempt)
  if not (attempt.history and attempt.history.steps[name]) then
    steps.refuse_if_undoing(attempt)
  end
  if state.bytes > steps.MAX_BYTES then
    error(errors.new("limit", "the results of its steps take more than the limit of 8 MiB", { permanent = true }), 0)
  end
  local result = steps.perform(attempt, name, fn, options, stop)
  state.bytes = state.bytes + #result
  state.undos[#state.undos + 1] = options.undo and { name = name, undo = options.undo, result = result }
  return steps.decode(result)
end

---After the handler has ended: withdraws the start of each once step that surely did not happen, notes one that may
---have, and waits until the ledger has all the records.
---@param attempt moonpost.Attempt
function steps.finish(attempt)
  local state, claims, delivery = steps_of(attempt), attempt.consumer.claims, attempt.delivery
  for _, name in ipairs(next(state.open) and text.keys(state.open) or NONE) do
    if state.open[name] == "running" then
      state.doubt = name
    else
      claims:step(delivery, "clear", name)
    end
  end
  if state.pins and state.pins.running then
    state.pins:call {}
  end
  if state.unanswered > 0 then
    claims:step(delivery, "clear", "") -- This changes nothing, and is answered after all before it.
  end
end

return steps
