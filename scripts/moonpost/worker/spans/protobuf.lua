-- OTLP's binary form. Each field begins with a byte that holds its number and its type.

local text = require "moonpost.text"

local char, pack, sub, utf8_of = string.char, string.pack, string.sub, text.utf8

---@type moonpost.SpanFormat
local protobuf = { content_type = "application/x-protobuf" } --[[@as any]]

---@param number integer
---@return string
local function varint(number)
  return number >> 7 == 0 and char(number) or char(number & 0x7F | 0x80) .. varint(number >> 7)
end

---@param number integer
---@param bytes string A text, or a message.
---@return string
local function field(number, bytes)
  local size = #bytes
  return (size < 128 and char(number << 3 | 2, size) or char(number << 3 | 2) .. varint(size)) .. bytes
end

---@param number integer The field of the list that they are in.
---@param list moonpost.SpanAttributes
---@return string
local function attributes(number, list)
  local encoded = ""
  for index = 1, #list, 2 do
    local value = list[index + 1]
    if value then
      local any = value == true and "\x10\1"
        or type(value) == "string" and field(1, utf8_of(value))
        or "\x18" .. varint(value --[[@as integer]])
      encoded = encoded .. field(number, field(1, list[index] --[[@as string]]) .. field(2, any))
    end
  end
  return encoded
end

---@param context moonpost.TraceContext
---@param at integer Of 16 hex digits.
---@return integer
local function word(context, at)
  return tonumber(sub(context, at, at + 15), 16)
end

---@param context moonpost.TraceContext
---@return string fields The trace's id, the span's id and the trace's state, which spans and links number alike.
local function place(context)
  local ids = pack(">c2i8i8c2i8", "\x0A\16", word(context, 4), word(context, 20), "\x12\8", word(context, 37))
  return #context > 55 and ids .. field(3, context:match "\n(.-)\n") or ids
end

function protobuf.shape(name, kind, list)
  return field(5, utf8_of(name)) .. char(0x30, kind) .. attributes(9, list)
end

function protobuf.span(span, began, ended)
  local encoded = place(span.context)
    .. (span.parent and pack(">c2i8", "\x22\8", word(span.parent, 37)) or "")
    .. span.shape
    .. pack("<Bi8Bi8", 0x39, began, 0x41, ended)
    .. attributes(9, span.attributes)
  for index = 1, span.links and #span.links or 0 do
    encoded = encoded .. field(13, place(span.links[index]))
  end
  return field(2, span.error and encoded .. field(15, field(2, utf8_of(span.error)) .. "\x18\2") or encoded)
end

function protobuf.request(resource, version, spans)
  local scope = field(1, field(1, "moonpost") .. field(2, version))
  return field(1, field(1, attributes(1, resource)) .. field(2, scope .. table.concat(spans)))
end

function protobuf.rejected(body)
  local digits, count = body:match "^\x0A[\x80-\xFF]*.\x08([\x80-\xFF]*.)" or "", 0
  for index = #digits, 1, -1 do
    count = count << 7 | digits:byte(index) & 0x7F
  end
  return count
end

return protobuf
