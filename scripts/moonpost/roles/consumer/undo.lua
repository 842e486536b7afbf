-- `msg:undo`, and an operator's cancel: how a workflow ends other than by success.
--
-- An undo is a closure of the handler's, so a message that is being undone runs from the top like any other. But it
-- starts no step and no wait, and wherever that run ends, the undos of the steps that it has passed are called.

local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local steps = require "moonpost.roles.consumer.steps"
local text = require "moonpost.text"
local waits = require "moonpost.roles.consumer.waits"

local PREFIX, MAX_REASON = "undo: ", 500

---@class moonpost.Attempt
---@field undo_reason? string Its handler has called `msg:undo`.
---@field ending? moonpost.Ending

---@alias moonpost.Ending { kind: "undone"|"cancelled", reason: string }

local undo = {}

---Does not return.
---@param attempt moonpost.Attempt
---@param reason any
---@param stop moonpost.Stop
function undo.begin(attempt, reason, stop)
  waits.check_place(attempt, "msg:undo")
  local words = text.clip(reason == nil and "the handler asked for it" or faults.describe(reason), MAX_REASON)
  if not steps.undoing(attempt) then
    steps.pin(attempt, stop)
    steps.note_undo(attempt, words, stop)
  end
  attempt.undo_reason = words
  stop(attempt, errors.new("undoing", "it is being undone"))
end

---@param attempt moonpost.Attempt
---@return string? name Of a step that had an undo when it ran, and has none in this run.
local function missing(attempt)
  local history, known = attempt.history, {}
  for _, one in ipairs(steps.undos(attempt)) do
    known[one.name] = true
  end
  for _, entry in ipairs(history and history.journal or {}) do
    if entry.undoable and not known[entry.name] and not (history and history.steps[PREFIX .. entry.name]) then
      return entry.name
    end
  end
end

---Calls the undos, last first, once the handler's run has ended. Each is a step, and has the consumer's `timeout`.
---@param attempt moonpost.Attempt
---@param fault? moonpost.Fault How that run ended.
---@param stop moonpost.Stop
---@return moonpost.Fault? fault
local function run_undos(attempt, fault, stop)
  local code, absent = fault and errors.is(fault.value) and fault.value.code, missing(attempt)
  if code == "interrupted" or (absent and fault and code ~= "undoing") then
    return fault
  elseif absent then
    local message = "the undo of step %s is missing: the handler no longer gets to it (put it back, and replay)"
    return faults.fault(errors.new("invalid", message:format(text.quote(absent)), { permanent = true }))
  end
  local undos = steps.undos(attempt)
  for index = #undos, 1, -1 do
    local one = undos[index]
    attempt.stopped = nil
    fault = faults.outcome(attempt.generation:call(attempt, function()
      steps.perform(attempt, PREFIX .. one.name, function(key)
        local result, err = one.undo(steps.decode(one.result), key)
        return result ~= false and (result ~= nil or err == nil), err
      end, {}, stop)
    end))
    if fault then
      return fault
    end
  end
  -- Only what led up to the handler's own call is meant to be sent.
  attempt.staged = attempt.undo_reason and not waits.missed(attempt) and attempt.staged or nil
  attempt.ending = { kind = "undone", reason = steps.undoing(attempt) or "" }
end

---Ends a message that is cancelled or is being undone, once the handler's run has ended. May wait.
---@param attempt moonpost.Attempt
---@param fault? moonpost.Fault How that run ended.
---@param stop moonpost.Stop
---@return moonpost.Fault? fault
function undo.conclude(attempt, fault, stop)
  if steps.undoing(attempt) then
    fault = run_undos(attempt, fault, stop)
  elseif attempt.history and attempt.history.cancelled then
    attempt.ending = { kind = "cancelled", reason = "an operator has cancelled it" }
  end
  if attempt.ending then
    local needs, delivery = attempt.consumer.needs, attempt.delivery
    local totals = needs.ledger:prefix(needs.ledger:partition(delivery.digest)) .. "totals"
    table.insert(
      steps.staged(attempt).writes,
      { "HINCRBY", totals, attempt.ending.kind .. ":" .. delivery.consumer, "1" }
    )
  end
  return fault
end

return undo
