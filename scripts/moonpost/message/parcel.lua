-- A parcel is fields of our own together with a message's exact properties and body, as one string. Notices and checks
-- travel as parcels.

local amqp = require("moonpost.native").amqp

local FORMAT, LAYOUT = 1, ">Bs4s4"

local Parcel = {}

---The properties of a message whose body is a parcel.
Parcel.PROPERTIES = assert(amqp.encode_properties { delivery_mode = 2, content_type = "application/x-moonpost" })

---@param fields table
---@param properties? string
---@param body? string
---@return string
function Parcel.write(fields, properties, body)
  return string.pack(LAYOUT, FORMAT, assert(amqp.encode_table(fields)), properties or "") .. (body or "")
end

---@param bytes string
---@return table? fields
---@return string properties Or the reason.
---@return string? body
function Parcel.read(bytes)
  local ok, format, encoded, properties, rest = pcall(string.unpack, LAYOUT, bytes)
  local fields = ok and format == FORMAT and amqp.decode_table(encoded)
  if not fields then
    return nil, "it is not in Moonpost's format " .. FORMAT
  end
  return fields, properties, bytes:sub(rest)
end

---@param queue string One of Moonpost's own.
---@param parcel string
---@return moonpost.Envelope
function Parcel.address(queue, parcel)
  return { exchange = "", routing_key = queue, properties = Parcel.PROPERTIES, body = parcel }
end

return Parcel
