-- One message's steps, waits and undos, as `trace`, `waiting`, `failed show` and the dashboard show them.

local Workflow = require "moonpost.message.workflow"
local json = require("moonpost.native").json
local text = require "moonpost.text"

---@class moonpost.ShownEntry
---@field kind "step"|"undo"|"sleep"|"wait"|"gather"
---@field name string For an undo, that of its step.
---@field at? number When a step or an undo finished, or a wait began.
---@field result? any A step's.
---@field undoable? boolean The step has an undo.
---@field events? string[] Those that it waits for, with their key.
---@field key? string
---@field items? integer A gather's.
---@field ends_at? number While it waits: the end of a sleep, or the timeout.
---@field ended_at? number
---@field ending? moonpost.AnswerKind
---@field event? { name: string, id: string } The one that came.

local journal = {}

---@param entry moonpost.JournalEntry
---@param ends_at? number
---@return moonpost.ShownEntry
function journal.entry(entry, ends_at)
  local undone, event = entry.kind == "step" and entry.name:match "^undo: (.*)$", Workflow.event(entry)
  local shown = { kind = undone and "undo" or entry.kind, name = undone or entry.name, undoable = entry.undoable }
  shown.at, shown.ended_at, shown.ending = entry.at > 0 and entry.at or nil, entry.ended, Workflow.ending(entry)
  shown.events, shown.key, shown.items, shown.ends_at = entry.events, entry.key, entry.count, ends_at
  shown.event = event and { name = event.name, id = event.id }
  if entry.result and not undone then
    shown.result = json.decode(entry.result, 200)
  end
  return text.printable(shown)
end

---@param state moonpost.ClaimState
---@param now number
---@return moonpost.ShownEntry[]? entries In order. Nil for a message that has neither waited nor anything to undo.
function journal.of(state, now)
  local entries, wanted = json.array {}, state.wait ~= nil
  for index, entry in ipairs(state.journal) do
    local ends_at = entry == state.wait and state.wait_ends_in and now + state.wait_ends_in or nil
    entries[index], wanted = journal.entry(entry, ends_at), wanted or entry.undoable == true
  end
  return wanted and entries or nil
end

return journal
