-- The stored forms of a workflow: the record of a message that has waited, a wait's answer, and an event.
--
-- A record is a head, behind its length, and then the message's body. The head has the rest of the message and its
-- journal, so a script can read it without the body.

local Parked = require "moonpost.message.parked"
local native = require "moonpost.native"

local FORMAT, HEAD, ENTRY = 1, ">BBs1s1s4", ">Bs1I6"
local STEP, WAIT, EVENT = ">s4", ">c4s1s2I3I6s4", ">s1s1s1s4"
local KINDS = { "step", "step", "sleep", "wait", "gather" }
local CODES, UNDOABLE_STEP, TRIED = { step = 1, sleep = 3, wait = 4, gather = 5 }, 2, 0x80

---How a wait has ended: "event"; "complete", if every item has; "elapsed", at its time or its timeout; "overflow", if the
---items' replies are too large; or by an operator: "woken", "cancelled" or "undone".
---@alias moonpost.AnswerKind "event"|"complete"|"elapsed"|"overflow"|"woken"|"cancelled"|"undone"

local ANSWERS =
  { e = "event", g = "complete", t = "elapsed", l = "overflow", w = "woken", c = "cancelled", u = "undone" }

---A finished step, or a wait.
---@class moonpost.JournalEntry
---@field kind "step"|"sleep"|"wait"|"gather"
---@field name string
---@field at number When a step finished or a wait began, in Unix seconds; 0 if that is not known.
---@field result? string A step's, as JSON.
---@field undoable? boolean The step had an `undo`.
---@field token? string Four bytes that tell this wait from any other of the same message.
---@field tried? boolean A canary has begun this wait.
---@field key? string That of the events it waits for.
---@field events? string[] Their names.
---@field count? integer A gather's items.
---@field answer? string See `Workflow.answer`. Absent while it waits.
---@field ended? number When it was answered.

---@class moonpost.Workflow
---@field journal moonpost.JournalEntry[] In order. The last is a wait.
---@field seed? string From which the ids of its staged sends are made.
---@field line? string The key in whose line the message waits. The record then has no properties and no body.
---@field package message string

---An event that a wait has taken.
---@class moonpost.StoredEvent
---@field name string
---@field id string
---@field routing_key string
---@field properties string
---@field body string
---@field stamp? string Sorts the events of one key by their arrival.

local Workflow = {}

---@param entry moonpost.JournalEntry
---@return string
local function write_entry(entry)
  local code = (entry.undoable and UNDOABLE_STEP or CODES[entry.kind]) | (entry.tried and TRIED or 0)
  local start = string.pack(ENTRY, code, entry.name, entry.at * 1000 // 1)
  if entry.kind == "step" then
    return start .. string.pack(STEP, entry.result)
  end
  local events, ended = table.concat(entry.events or {}, " "), (entry.ended or 0) * 1000 // 1
  return start .. string.pack(WAIT, entry.token, entry.key or "", events, entry.count or 0, ended, entry.answer or "")
end

---@param head string
---@param at integer
---@return moonpost.JournalEntry
---@return integer following
local function read_entry(head, at)
  local code, name, time, rest = string.unpack(ENTRY, head, at)
  local entry = { kind = KINDS[code & ~TRIED], name = name, at = time / 1000, undoable = code == UNDOABLE_STEP or nil }
  if entry.kind == "step" then
    entry.result, rest = string.unpack(STEP, head, rest)
    return entry, rest
  end
  local token, key, events, count, ended, answer, following = string.unpack(WAIT, head, rest)
  entry.token, entry.count = token, entry.kind == "gather" and count or nil
  entry.tried = code & TRIED > 0 or nil
  entry.answer, entry.ended = answer ~= "" and answer or nil, ended > 0 and ended / 1000 or nil
  if entry.kind == "wait" then
    entry.key, entry.events = key, {}
    for event in events:gmatch "[^ ]+" do
      entry.events[#entry.events + 1] = event
    end
  end
  return entry, following
end

---@param delivery moonpost.Delivery
---@param journal moonpost.JournalEntry[]
---@param seed? string
---@return string record
function Workflow.write(delivery, journal, seed)
  local line = delivery.taken and delivery.taken.key
  local properties = line and "\0\0" or delivery.properties
  local message = Parked.write {
    copied = delivery.copied,
    round = delivery.round,
    routing_key = delivery.routing_key,
    id = native.amqp.peek(properties) ~= delivery.id and delivery.id or "",
    name = delivery.name,
    properties = properties,
    body = "",
  }
  local parts = { string.pack(HEAD, FORMAT, line and 1 or 0, line or "", seed or "", message) }
  for index, entry in ipairs(journal) do
    parts[index + 1] = write_entry(entry)
  end
  return string.pack(">s4", table.concat(parts)) .. (line and "" or delivery.body)
end

---@param record string It may lack its body.
---@return moonpost.Workflow
local function read(record)
  local head, body_at = string.unpack(">s4", record)
  local format, in_line, line, seed, message, at = string.unpack(HEAD, head)
  local journal = {}
  while at <= #head do
    journal[#journal + 1], at = read_entry(head, at)
  end
  assert(format == FORMAT and journal[#journal].token)
  message = message .. record:sub(body_at)
  seed, line = seed ~= "" and seed or nil, in_line == 1 and line or nil
  return { journal = journal, seed = seed, line = line, message = message }
end

---@param record string It may lack its body.
---@return moonpost.Workflow? workflow Nil if the record is corrupt.
function Workflow.read(record)
  local sound, workflow = pcall(read, record)
  return sound and workflow or nil
end

---@param workflow moonpost.Workflow
---@param depth integer How deep its headers may nest.
---@return table delivery Without its digest.
function Workflow.delivery(workflow, depth)
  local delivery = Parked.read(workflow.message, depth)
  delivery.id = delivery.id ~= "" and delivery.id or native.amqp.peek(delivery.properties)
  return delivery
end

---@param kind moonpost.AnswerKind
---@param event? string For "event": as the ledger gives it, behind its stamp.
---@return string answer
function Workflow.answer(kind, event)
  for letter, known in pairs(ANSWERS) do
    if known == kind then
      return letter .. (event or "")
    end
  end
  error("unknown answer " .. kind)
end

---@param entry moonpost.JournalEntry
---@return moonpost.AnswerKind? kind Nil while it waits.
function Workflow.ending(entry)
  return entry.answer and ANSWERS[entry.answer:sub(1, 1)]
end

---@param event moonpost.StoredEvent
---@return string
function Workflow.write_event(event)
  return string.pack(EVENT, event.name, event.id, event.routing_key, event.properties) .. event.body
end

---@param record string
---@param at? integer
---@return moonpost.StoredEvent
function Workflow.read_event(record, at)
  local name, id, routing_key, properties, rest = string.unpack(EVENT, record, at)
  return { name = name, id = id, routing_key = routing_key, properties = properties, body = record:sub(rest) }
end

---@param entry moonpost.JournalEntry
---@return moonpost.StoredEvent? event The one that answered it.
function Workflow.event(entry)
  if Workflow.ending(entry) ~= "event" then
    return nil
  end
  local answer = entry.answer --[[@as string]]
  local event = Workflow.read_event(answer, 18)
  event.stamp = answer:sub(2, 17)
  return event
end

return Workflow
