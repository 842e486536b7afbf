-- OTLP's binary form. Each field begins with a byte that holds its number and its type.

local native = require "moonpost.native"
local text = require "moonpost.text"

local char, attributes = string.char, native.otlp.protobuf_attributes

---@type moonpost.SpanFormat
local protobuf = { content_type = "application/x-protobuf", span = native.otlp.protobuf_span } --[[@as any]]

---@param number integer
---@return string
local function varint(number)
  return number >> 7 == 0 and char(number) or char(number & 0x7F | 0x80) .. varint(number >> 7)
end

---@param number integer
---@param bytes string A text, or a message.
---@return string
local function field(number, bytes)
  return char(number << 3 | 2) .. varint(#bytes) .. bytes
end

function protobuf.shape(name, kind, list)
  return field(5, text.utf8(name)) .. char(0x30, kind) .. attributes(list, 9)
end

function protobuf.request(resource, version, spans)
  local scope = field(1, field(1, "moonpost") .. field(2, version))
  return field(1, field(1, attributes(resource, 1)) .. field(2, scope .. table.concat(spans)))
end

function protobuf.rejected(body)
  local digits, count = body:match "^\x0A[\x80-\xFF]*.\x08([\x80-\xFF]*.)" or "", 0
  for index = #digits, 1, -1 do
    count = count << 7 | digits:byte(index) & 0x7F
  end
  return count
end

return protobuf
