-- Writes a busted spec that gives a consumer the messages on which it has failed, with their finished steps and waits.
--
-- The messages are other people's data. Each piece is written as a literal, or escaped onto one line of a comment.

local Headers = require "moonpost.message.headers"
local Item = require "moonpost.message.item"
local Raised = require "moonpost.message.raised"
local Workflow = require "moonpost.message.workflow"
local errors = require "moonpost.errors"
local failed_store = require "moonpost.operations.failures"
local journal = require "moonpost.operations.journal"
local native = require "moonpost.native"
local text = require "moonpost.text"

local json = native.json
-- Lua's parser takes about 200 levels.
local MAX_DEPTH = 150

-- The modules that the spec requires.
local KIT, API = "moonpost.testing", "moonpost"

local HEAD = [[
-- Each case fails as its message did, and passes once the handler is mended. Run it with `moonpost test`.
-- It holds real data: take out what must not be committed.

local testing = require %q
]]

local CASE = [[

%s
it(%s, function()
  local t = testing.start %s
  finally(function()
    t:stop()
  end)
  -- If the handler calls HTTP or SQL, stub that here with t.http:stub or t.sql:stub.
  local outcome = t:handle(%s, %s)
  %s
end)
]]

local CHECK = 'assert.equal("done", outcome.status, outcome.error)'
local WORKFLOW_CHECK = "assert(({ done = true, waiting = true, undone = true })[outcome.status], outcome.error)"

local FIRST = { "app", "kind", "name", "id", "routing_key", "key", "properties", "headers", "body", "steps", "waits" }

local spec_writer = {}

---@param character string
---@return string
local function escape(character)
  return ("\\u{%X}"):format(utf8.codepoint(character))
end

---Beyond `text.line`, it spells out what would break a line or turn its direction in an editor.
---@param bytes string
---@return string
local function one_line(bytes)
  local line = text.line((bytes:gsub("\xC2[\x80-\x9F]", escape)))
  return (
    line:gsub("\xE2\x80[\x8B-\x8F\xA8-\xAE]", escape):gsub("\xE2\x81[\xA6-\xA9]", escape):gsub("\xEF\xBB\xBF", escape)
  )
end

---@param bytes string
---@return string
local function quoted(bytes)
  local quote = bytes:find '"' and "'" or '"'
  return quote .. one_line((bytes:gsub("[\\" .. quote .. "]", "\\%0"))) .. quote
end

---@param number number
---@return string
local function numeral(number)
  local plain = number ~= math.mininteger and tonumber(tostring(number)) == number
  return plain and tostring(number) or ("%q"):format(number)
end

---@param name string
---@return string
local function key_of(name)
  return name:find "^[%a_][%w_]*$" and load("local " .. name) and name or ("[%s]"):format(quoted(name))
end

---@param value any Made of strings, numbers, booleans, nulls, lists and tables with names for keys.
---@param indent string
---@return string
local function literal(value, indent)
  if value == json.null then
    return ("require(%q).json.null"):format(API)
  elseif type(value) ~= "table" then
    return type(value) == "string" and quoted(value) or type(value) == "number" and numeral(value) or tostring(value)
  elseif next(value) == nil then
    return json.encode(value) == "[]" and ("require(%q).json.array {}"):format(API) or "{}"
  end
  local inner, lines, written = indent .. "  ", {}, {}
  for _, keys in ipairs { FIRST, value[1] == nil and text.keys(value) or {} } do
    for _, key in ipairs(keys) do
      if value[key] ~= nil and not written[key] then
        lines[#lines + 1], written[key] = ("%s%s = %s,\n"):format(inner, key_of(key), literal(value[key], inner)), true
      end
    end
  end
  for _, item in ipairs(value) do
    lines[#lines + 1] = inner .. literal(item, inner) .. ",\n"
  end
  return "{\n" .. table.concat(lines) .. indent .. "}"
end

---@param map table?
---@return table?
local function unless_empty(map)
  return map and next(map) and map or nil
end

---@param record moonpost.FailureRecord
---@param notice moonpost.Notice
---@return string
local function comment(record, notice)
  local raised = Raised.read(notice.raised)
  local time = os.date("!%Y-%m-%d %H:%M:%S UTC", math.floor(record.failed_at))
  local lines = { ("It failed at %s%s:"):format(time, raised.release and ", in release " .. raised.release or "") }
  lines[2] = "  " .. notice.error
  for _, frame in ipairs(raised.stack) do
    lines[#lines + 1] = "    at " .. frame
  end
  if notice.uncertain then
    lines[#lines + 1] = ("Step %s was uncertain, and runs here. If it happened, add it to `steps`."):format(
      text.quote(notice.uncertain)
    )
  end
  for index, line in ipairs(lines) do
    lines[index] = "-- " .. one_line(line)
  end
  return table.concat(lines, "\n")
end

---@param event moonpost.StoredEvent
---@return table
local function event_of(event)
  local properties = native.amqp.decode_properties(event.properties, false, MAX_DEPTH) or {}
  local given = { name = event.name, id = event.id, routing_key = event.routing_key, body = event.body }
  given.headers = unless_empty(Headers.visible(properties).headers)
  properties.headers, properties.message_id = nil, nil
  given.properties = unless_empty(properties)
  return given
end

---@param worker moonpost.Worker
---@param record moonpost.FailureRecord
---@param state moonpost.ClaimState
---@return table[] waits As `t:handle` takes them.
local function waits_of(worker, record, state)
  local waits, digest = {}, worker.failures.digest(record.ref)
  for _, entry in ipairs(state.journal) do
    local event, ending = Workflow.event(entry), Workflow.ending(entry)
    local wait = { kind = entry.kind, name = entry.name, key = entry.key, event = event and event_of(event) }
    wait.ending, wait.items = (ending == "overflow" or ending == "undone") and ending or nil, entry.count and {}
    for index = 1, entry.count or 0 do
      wait.items[index] = {}
    end
    if entry.count then
      worker.workflows.gathers:read(record.consumer, digest, entry, function(index, outcome)
        wait.items[index].reply, wait.items[index].error = Item.read_outcome(outcome)
      end)
    end
    waits[#waits + 1] = entry.token and wait
  end
  return waits
end

---@param worker moonpost.Worker
---@param record moonpost.FailureRecord
---@return string
local function case(worker, record)
  local notice = record.stage == "consume" and worker.failures:notice(record.ref, "notice", worker:deadline())
  local properties = notice and native.amqp.decode_properties(notice.properties, false, MAX_DEPTH)
  if not (notice and properties) then
    local why = record.stage == "consume" and "its message cannot be read"
      or ("it is of stage %s, where no handler has failed"):format(record.stage)
    return errors.raise("invalid", "there is no spec for %s: %s", text.quote(record.id), why)
  end
  local message = { routing_key = notice.routing_key or "", body = notice.body, key = Headers.key(properties) }
  message.headers, message.steps = unless_empty(Headers.visible(properties).headers), unless_empty(notice.steps)
  local state = failed_store.state(worker, record, worker:deadline())
  message.waits, message.undoing = state and unless_empty(waits_of(worker, record, state)), state and state.undoing
  -- A message that came without an id was given one, by which its steps are known.
  message.id = (message.steps or message.waits or message.undoing) and notice.message_id or properties.message_id
  properties.headers, properties.message_id = nil, nil
  message.properties = unless_empty(properties)

  local secrets, source = {}, worker.options.app
  for name in pairs(worker.generation.secrets) do
    secrets[name] = "not the real secret"
  end
  local options = { time = math.floor(record.failed_at), env = unless_empty(secrets) }
  options.app = type(source) == "string" and source:match "[^/]*$" or "app.lua"
  local title, consumer = quoted(("%s handles %s"):format(record.consumer, record.id)), quoted(record.consumer)
  local spec = worker.app.consumers[record.consumer]
  local is_workflow = state and journal.of(state, 0) or spec and spec.awaits
  local check = is_workflow and WORKFLOW_CHECK or CHECK
  return CASE:format(comment(record, notice), title, literal(options, "  "), consumer, literal(message, "  "), check)
end

---Raises for a record on which no handler has failed, and if Redis stays away.
---@param worker moonpost.Worker
---@param records moonpost.FailureRecord[]
---@return string source
function spec_writer.write(worker, records)
  local parts = { HEAD:format(KIT) }
  for index, record in ipairs(records) do
    parts[index + 1] = case(worker, record)
  end
  return table.concat(parts)
end

return spec_writer
