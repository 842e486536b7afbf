-- What the ledger knows of one message for one consumer, as `ledger.describe` in redis/prelude.lua gives it.

local Workflow = require "moonpost.message.workflow"

-- A wait with no timeout is due in some hundred years.
local NEVER_SECONDS = 1e9

---@class moonpost.AttemptError
---@field attempt integer
---@field at number
---@field error string

---@class moonpost.Notes
---@field errors moonpost.AttemptError[] Of the present round: the first 19, and the last.
---@field steps table<string, string> Each finished step's result, as JSON.
---@field step_places? table<string, integer> The order in which they finished.
---@field uncertain? string A once step that was started and not finished.
---@field raised? string Of the error that ended the present round: see message/raised.lua.

---@class moonpost.Deferrals
---@field count integer
---@field since number The first, in Unix seconds.
---@field reason string That of the last, as are the round and the attempts that were spent by then.
---@field round integer
---@field attempts integer

---@class moonpost.ClaimState: moonpost.Notes
---@field done boolean
---@field known boolean It has been claimed, and is not resolved.
---@field lease number Seconds left.
---@field round integer
---@field attempts integer
---@field lapses integer
---@field retry_in number
---@field deferred? moonpost.Deferrals
---@field deferring? boolean Its last run ended with a deferral.
---@field id? string Once an attempt has failed or deferred.
---@field lost boolean The scanner has found that it never came back.
---@field journal moonpost.JournalEntry[] Its finished steps and its waits, in the order in which they ran.
---@field seed? string From which the ids of its staged sends are made.
---@field workflow? moonpost.Workflow Its record, without the body, if it has waited.
---@field waits table<string, integer> The place of each wait in the journal.
---@field wait? moonpost.JournalEntry The last of them.
---@field waiting? boolean That one has no answer yet.
---@field wait_ends_in? number Seconds until it ends or times out, if it does.
---@field undoing? string Why it is being undone.
---@field cancelled? boolean An operator has ended its wait, and it is not to run again.

local ClaimState = {}

---@param a moonpost.AttemptError
---@param b moonpost.AttemptError
---@return boolean
local function by_attempt(a, b)
  return a.attempt < b.attempt
end

---@param state moonpost.ClaimState
---@param notes table<string, string>
local function read_attempts(state, notes)
  for field, value in pairs(notes) do
    local kind, name = field:match "^(%a+):(.*)$"
    if kind == "deferred" then
      state.deferred = state.deferred or {}
      state.deferred[name] = name == "reason" and value:sub(2) or name == "since" and value / 1000 or tonumber(value)
    elseif kind == "started" then
      state.uncertain = state.uncertain and state.uncertain > name and state.uncertain or name
    elseif kind == "error" then
      local round, attempt, time, reason = value:match "^(%d+) (%d+) (%d+) (.*)$"
      local entry = tonumber(round) == state.round and { attempt = tonumber(attempt), at = time / 1000, error = reason }
      state.errors[#state.errors + 1] = entry or nil
    end
  end
  state.deferring = state.deferred and state.deferred.round == state.round and state.deferred.attempts == state.attempts
  table.sort(state.errors, by_attempt)
end

---@param state moonpost.ClaimState
---@param workflow moonpost.Workflow
---@param answer? string The note of its last wait's.
local function read_record(state, workflow, answer)
  local journal = workflow.journal
  for place, entry in ipairs(journal) do
    state.journal[place], state.steps[entry.name] = entry, entry.result or state.steps[entry.name]
    state.waits[entry.name] = entry.token and place or state.waits[entry.name]
  end
  local wait, time, rest = journal[#journal], (answer or ""):match "^=(%d+) ()"
  state.workflow, state.wait, state.seed = workflow, wait, workflow.seed or state.seed
  if answer and time then
    wait.ended, wait.answer = time / 1000, answer:sub(rest)
  end
  local ending = Workflow.ending(wait)
  state.cancelled = ending == "cancelled" or nil
  state.undoing = state.undoing or ending == "undone" and "an operator has cancelled it" or nil
end

---Adds the steps that have finished since the last wait. One that 0.1.0 or an operator has recorded has no place.
---@param state moonpost.ClaimState
---@param notes table<string, string>
local function read_steps(state, notes)
  local found, places = {}, {}
  for field, result in pairs(notes) do
    local name = field:match "^step:(.*)$"
    if name and not state.steps[name] then
      local time, place, undoable = (notes["ran:" .. name] or ""):match "^=(%d+) (%d+) (%d)$"
      local entry =
        { kind = "step", name = name, result = result, at = (time or 0) / 1000, undoable = undoable == "1" or nil }
      found[#found + 1], places[entry] = entry, tonumber(place) or math.huge
    end
  end
  table.sort(found, function(a, b)
    return places[a] < places[b] or (places[a] == places[b] and a.name < b.name)
  end)
  for _, entry in ipairs(found) do
    state.journal[#state.journal + 1], state.steps[entry.name] = entry, entry.result
  end
end

---@param reply any[]
---@param earlier? moonpost.Workflow Its record, if that has been read before.
---@return moonpost.ClaimState
function ClaimState.read(reply, earlier)
  local state = {
    done = reply[1] == 1,
    known = reply[2] == 1,
    lease = reply[3] / 1000,
    round = reply[4],
    attempts = reply[5],
    lapses = reply[6],
    retry_in = reply[7] / 1000,
    lost = reply[9] == 1,
    errors = {},
    steps = {},
    journal = {},
    waits = {},
  }
  local notes, phase, workflow = {}, reply[10], reply[11] ~= "" and Workflow.read(reply[11], earlier)
  for at = 1, #reply[8], 2 do
    notes[reply[8][at]] = reply[8][at + 1]
  end
  -- These begin with "=", so that a worker of 0.1.0 does not take them for the note of an error.
  state.id, state.seed = notes.id and notes.id:sub(2), notes.seed and notes.seed:sub(2)
  state.undoing = notes.undo and notes.undo:sub(2)
  state.raised = notes.raised and notes.raised:match(("^=%d (.+)$"):format(state.round))
  read_attempts(state, notes)
  if workflow then
    read_record(state, workflow, notes.answer)
  end
  read_steps(state, notes)
  for place, entry in ipairs(state.journal) do
    if entry.kind == "step" and entry.at > 0 then
      state.step_places = state.step_places or {}
      state.step_places[entry.name] = place
    end
  end
  if phase == "O" or phase == "T" or phase == "E" then
    state.waiting, state.wait_ends_in, state.retry_in =
      true, state.retry_in < NEVER_SECONDS and state.retry_in or nil, 0
  end
  return state
end

return ClaimState
