-- Puts a workflow's steps, waits and undos into words, for `waiting`, `trace` and `failed show`.

local json = require("moonpost.native").json
local output = require "moonpost.cli.output"
local text = require "moonpost.text"

local ENDINGS = {
  complete = "every item had ended",
  elapsed = "its time was up",
  overflow = "its replies were too large",
  woken = "an operator woke it",
  cancelled = "an operator cancelled it",
  undone = "an operator had it undone",
}

local journal = {}

---@param wait moonpost.ShownEntry
---@return string
function journal.awaited(wait)
  return wait.events and table.concat(wait.events, " or ")
    or wait.items and output.count(wait.items, "item")
    or "its time"
end

---@param entry moonpost.ShownEntry
---@return string
local function course(entry)
  if entry.kind == "step" then
    local result = entry.result ~= json.null and json.encode(entry.result, 255)
    return (entry.undoable and "done, with an undo" or "done") .. (result and ": " .. text.clip(result, 200) or "")
  elseif entry.kind == "undo" then
    return "done"
  end
  local awaited = "for " .. journal.awaited(entry) .. (entry.key and " with key " .. text.quote(entry.key) or "")
  if not entry.ending then
    return awaited .. (entry.ends_at and ", until " .. output.time(entry.ends_at) or ", with no timeout")
  end
  local ending = entry.event and ("%s %s came"):format(entry.event.name, text.quote(entry.event.id))
  return ("%s; after %s %s"):format(awaited, output.span(entry.ended_at - entry.at), ending or ENDINGS[entry.ending])
end

---@param entry moonpost.ShownEntry
---@return string
function journal.line(entry)
  local time = entry.at and output.time(entry.at) .. "  " or ""
  return ("%s%s %s: %s"):format(time, entry.kind, text.quote(entry.name), course(entry))
end

return journal
