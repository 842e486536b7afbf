-- A check asks, some time after a send, whether its consumers have the message. It travels as a parcel with a copy of
-- that message, and so does the command to resend that is made from it.

local Envelope = require "moonpost.message.envelope"
local Parcel = require "moonpost.message.parcel"
local amqp = require("moonpost.native").amqp

---@class moonpost.DueCheck: moonpost.Envelope
---@field route string
---@field id string
---@field check moonpost.CheckPlan
---@field number integer Which of the plan's checks this is. 0 asks for the first send of a message without data.

local Check = {}

---@param envelope moonpost.Envelope
---@param number integer
---@return string parcel
function Check.write(envelope, number)
  return Parcel.write({
    route = envelope.route or "",
    id = envelope.id or "",
    exchange = envelope.exchange,
    routing_key = envelope.routing_key,
    extras = Envelope.write_extras(envelope),
    number = number,
  }, envelope.properties, envelope.body)
end

---@param parcel string
---@return moonpost.DueCheck?
---@return string? reason
function Check.read(parcel)
  local fields, properties, body = Parcel.read(parcel)
  if not fields then
    return nil, properties
  end
  local check = { number = fields.number, properties = properties, body = body }
  local sound = math.type(check.number) == "integer"
    and check.number >= 0
    and Envelope.read_extras(fields.extras, check)
  for _, name in ipairs { "route", "id", "exchange", "routing_key" } do
    sound, check[name] = sound and type(fields[name]) == "string" and #fields[name] <= 255, fields[name]
  end
  if not (sound and check.check and amqp.decode_properties(properties, true, 255)) then
    return nil, "it is no check"
  end
  return check
end

return Check
