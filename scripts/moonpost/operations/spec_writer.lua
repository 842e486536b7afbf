-- Writes a busted spec that gives a consumer the messages on which it has failed, with their finished steps.
--
-- The messages are other people's data. Each piece is written as a literal, or escaped onto one line of a comment.

local Headers = require "moonpost.message.headers"
local Raised = require "moonpost.message.raised"
local errors = require "moonpost.errors"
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
  assert.equal("done", outcome.status, outcome.error)
end)
]]

local FIRST = { "app", "id", "routing_key", "key", "properties", "headers", "body", "steps" }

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
  -- A message that came without an id was given one, by which its steps are known.
  message.id = message.steps and notice.message_id or properties.message_id
  properties.headers, properties.message_id = nil, nil
  message.properties = unless_empty(properties)

  local secrets, source = {}, worker.options.app
  for name in pairs(worker.generation.secrets) do
    secrets[name] = "not the real secret"
  end
  local options = { time = math.floor(record.failed_at), env = unless_empty(secrets) }
  options.app = type(source) == "string" and source:match "[^/]*$" or "app.lua"
  local title, consumer = quoted(("%s handles %s"):format(record.consumer, record.id)), quoted(record.consumer)
  return CASE:format(comment(record, notice), title, literal(options, "  "), consumer, literal(message, "  "))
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
