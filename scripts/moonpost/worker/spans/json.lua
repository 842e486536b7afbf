-- OTLP's JSON form: ids are in hex, enumerations are numbers, and 64-bit integers are strings.

local native = require "moonpost.native"
local text = require "moonpost.text"

local encode, sub = native.json.encode, string.sub

---@type moonpost.SpanFormat
local json = { content_type = "application/json" } --[[@as any]]

---@param bytes string
---@return string
local function quoted(bytes)
  return encode(bytes) or encode(text.utf8(bytes)) --[[@as string]]
end

---@param list moonpost.SpanAttributes
---@return string items With a comma before each.
local function attributes(list)
  local encoded = ""
  for index = 1, #list, 2 do
    local value = list[index + 1]
    if value then
      local any = value == true and '"boolValue":true'
        or type(value) == "string" and '"stringValue":' .. quoted(value)
        or '"intValue":"' .. encode(value) .. '"'
      encoded = encoded .. ',{"key":' .. encode(list[index]) .. ',"value":{' .. any .. "}}"
    end
  end
  return encoded
end

---@param context moonpost.TraceContext
---@return string start Of a span or a link.
local function place(context)
  local state = #context > 55 and '","traceState":' .. quoted(context:match "\n(.-)\n") or '"'
  return '{"traceId":"' .. sub(context, 4, 35) .. '","spanId":"' .. sub(context, 37, 52) .. state
end

-- The list of attributes is left open, for those of each span.
function json.shape(name, kind, list)
  return (',"name":%s,"kind":%d,"attributes":[%s'):format(quoted(name), kind, attributes(list):sub(2))
end

function json.span(span, began, ended)
  local links = ""
  for index = 1, span.links and #span.links or 0 do
    links = links .. (index == 1 and '],"links":[' or ",") .. place(span.links[index]) .. "}"
  end
  return place(span.context)
    .. (span.parent and ',"parentSpanId":"' .. sub(span.parent, 37, 52) .. '"' or "")
    .. span.shape
    .. attributes(span.attributes)
    .. links
    .. '],"startTimeUnixNano":"'
    .. encode(began)
    .. '","endTimeUnixNano":"'
    .. encode(ended)
    .. (span.error and '","status":{"code":2,"message":' .. quoted(span.error) .. "}}" or '"}')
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
