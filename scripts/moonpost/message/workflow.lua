-- The stored forms of a workflow: the record of a message that has waited, a wait's answer, and an event.
--
-- A record is a head, behind its length, and then the message's body. The head has the rest of the message and its
-- journal, so a script can read it without the body.

local Parked = require "moonpost.message.parked"
local native = require "moonpost.native"
local text = require "moonpost.text"

local amqp, pack, unpack = native.amqp, string.pack, string.unpack

-- Millions may wait, so a record holds no field that it does not need.
-- A head: format, routing key, properties, seed, the fields that few messages have; and then the journal's entries.
local FORMAT, HEAD = 1, ">Bs1s4s1s2"
-- An entry: code, name and time. A step then has its result, which is empty for null. A wait has its token, its key and
-- events or its count of items, and once it has ended, that time and its answer.
local ENTRY, STEP, TOKEN, EVENTS, ITEMS, ANSWER = ">Bs1I6", ">s3", "c4", ">s1s2", ">I3", ">I6s4"
local EVENT = ">s1s1s1s4"
local KINDS, CODES = { "step", "sleep", "wait", "gather" }, { step = 1, sleep = 2, wait = 3, gather = 4 }
local KIND, UNDOABLE, ANSWERED, TRIED = 0x0F, 0x20, 0x40, 0x80
local NONE = {}

---How a wait has ended: "event"; "complete", if every item has; "elapsed", at its time or its timeout; "overflow", if the
---items' replies are too large; or by an operator: "woken", "cancelled" or "undone".
---@alias moonpost.AnswerKind "event"|"complete"|"elapsed"|"overflow"|"woken"|"cancelled"|"undone"

local ANSWERS =
  { e = "event", g = "complete", t = "elapsed", l = "overflow", w = "woken", c = "cancelled", u = "undone" }
local LETTERS = {}
for letter, kind in pairs(ANSWERS) do
  LETTERS[kind] = letter
end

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
---@field package head string
---@field package routing_key string
---@field package properties string
---@field package body string
---@field package rare table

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
  local kind, answer = entry.kind, entry.answer
  local code = CODES[kind]
    | (entry.undoable and UNDOABLE or 0)
    | (answer and ANSWERED or 0)
    | (entry.tried and TRIED or 0)
  local start = pack(ENTRY, code, entry.name, entry.at * 1000 // 1)
  if kind == "step" then
    return start .. pack(STEP, entry.result ~= "null" and entry.result or "")
  end
  local subject = kind == "wait" and pack(EVENTS, entry.key or "", table.concat(entry.events, " "))
    or kind == "gather" and pack(ITEMS, entry.count)
    or ""
  return start .. entry.token .. subject .. (answer and pack(ANSWER, entry.ended * 1000 // 1, answer) or "")
end

---@param head string
---@param at integer
---@return moonpost.JournalEntry
---@return integer following
local function read_entry(head, at)
  local code, name, time, rest = unpack(ENTRY, head, at)
  local kind = assert(KINDS[code & KIND])
  if kind == "step" then
    local result, following = unpack(STEP, head, rest)
    result = result ~= "" and result or "null"
    return { kind = kind, name = name, at = time / 1000, result = result, undoable = code & UNDOABLE > 0 or nil },
      following
  end
  local token, key, events, count, ended, answer
  token, rest = unpack(TOKEN, head, rest)
  if kind == "wait" then
    key, events, rest = unpack(EVENTS, head, rest)
  elseif kind == "gather" then
    count, rest = unpack(ITEMS, head, rest)
  end
  if code & ANSWERED > 0 then
    ended, answer, rest = unpack(ANSWER, head, rest)
  end
  return {
    kind = kind,
    name = name,
    at = time / 1000,
    token = token,
    tried = code & TRIED > 0 or nil,
    key = key,
    events = events and text.words(events),
    count = count,
    ended = ended and ended / 1000,
    answer = answer,
  },
    rest
end

---@param delivery moonpost.Delivery
---@param journal moonpost.JournalEntry[]
---@param seed? string
---@return string record
function Workflow.write(delivery, journal, seed)
  local line = delivery.taken and delivery.taken.key
  local properties = line and "\0\0" or delivery.properties
  local id = amqp.peek(properties) ~= delivery.id and delivery.id or nil
  local rare = {}
  rare.line, rare.id, rare.name, rare.round, rare.copied = line, id, delivery.name, delivery.round, delivery.copied
  local extras = next(rare) and assert(amqp.encode_table(rare)) or ""
  local parts = { pack(HEAD, FORMAT, delivery.routing_key, properties, seed or "", extras) }
  for index, entry in ipairs(journal) do
    parts[index + 1] = write_entry(entry)
  end
  return pack(">s4", table.concat(parts)) .. (line and "" or delivery.body)
end

---@param record string It may lack its body.
---@param earlier? moonpost.Workflow
---@return moonpost.Workflow
local function read(record, earlier)
  local head, body_at = unpack(">s4", record)
  if earlier and earlier.head == head then
    return earlier
  end
  local format, routing_key, properties, seed, extras, at = unpack(HEAD, head)
  local journal, rare = {}, extras == "" and NONE or assert(amqp.decode_table(extras))
  while at <= #head do
    journal[#journal + 1], at = read_entry(head, at)
  end
  assert(format == FORMAT and journal[#journal].token)
  return {
    head = head,
    journal = journal,
    seed = seed ~= "" and seed or nil,
    line = rare.line,
    routing_key = routing_key,
    properties = properties,
    body = record:sub(body_at),
    rare = rare,
  }
end

---@param record string It may lack its body.
---@param earlier? moonpost.Workflow What the same message's record held before. It is returned if nothing has changed.
---@return moonpost.Workflow? workflow Nil if the record is corrupt.
function Workflow.read(record, earlier)
  local sound, workflow = pcall(read, record, earlier)
  return sound and workflow or nil
end

---@param workflow moonpost.Workflow
---@param depth integer How deep its headers may nest.
---@return table delivery Without its digest.
function Workflow.delivery(workflow, depth)
  local delivery, rare = Parked.restore(workflow.routing_key, workflow.properties, workflow.body, depth), workflow.rare
  delivery.id, delivery.name = rare.id or amqp.peek(workflow.properties), rare.name
  delivery.round, delivery.copied, delivery.workflow = rare.round, rare.copied, workflow
  return delivery
end

---@param kind moonpost.AnswerKind
---@param event? string For "event": as the ledger gives it, behind its stamp.
---@return string answer
function Workflow.answer(kind, event)
  return LETTERS[kind] .. (event or "")
end

---@param entry moonpost.JournalEntry
---@return moonpost.AnswerKind? kind Nil while it waits.
function Workflow.ending(entry)
  return entry.answer and ANSWERS[entry.answer:sub(1, 1)]
end

---@param event moonpost.StoredEvent
---@return string
function Workflow.write_event(event)
  return pack(EVENT, event.name, event.id, event.routing_key, event.properties) .. event.body
end

---@param record string
---@param at? integer
---@return moonpost.StoredEvent
function Workflow.read_event(record, at)
  local name, id, routing_key, properties, rest = unpack(EVENT, record, at)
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
