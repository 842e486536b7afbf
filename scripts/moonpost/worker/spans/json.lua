-- OTLP's JSON form: ids are in hex, enumerations are numbers, and 64-bit integers are strings.

local native = require "moonpost.native"
local text = require "moonpost.text"

local encode, attributes = native.json.encode, native.otlp.json_attributes

---@type moonpost.SpanFormat
local json = { content_type = "application/json", span = native.otlp.json_span } --[[@as any]]

---@param bytes string
---@return string
local function quoted(bytes)
  return encode(bytes) or encode(text.utf8(bytes)) --[[@as string]]
end

-- The list of attributes is left open, for those of each span.
function json.shape(name, kind, list)
  return (',"name":%s,"kind":%d,"attributes":[%s'):format(quoted(name), kind, attributes(list):sub(2))
end

function json.request(resource, version, spans)
  local start = '{"resourceSpans":[{"resource":{"attributes":[%s]},'
    .. '"scopeSpans":[{"scope":{"name":"moonpost","version":%s},"spans":['
  return start:format(attributes(resource):sub(2), quoted(version)) .. table.concat(spans, ",") .. "]}]}]}"
end

function json.rejected(body)
  local reply = native.json.decode(body)
  local partial = type(reply) == "table" and reply.partialSuccess
  return type(partial) == "table" and math.tointeger(tonumber(partial.rejectedSpans or 0)) or 0
end

return json
