-- How a delivery is stored while it is parked in its key's line: exactly as it came, with what was learned of it.

local Headers = require "moonpost.message.headers"

local FORMAT, LAYOUT = 1, ">BBI4s1s1s1s1s1s2s4"

local Parked = {}

---@param delivery table A delivery, or those of its fields that are to be stored.
---@return string record
function Parked.write(delivery)
  return string.pack(
    LAYOUT,
    FORMAT,
    delivery.copied and 1 or 0,
    delivery.round or 0,
    delivery.routing_key,
    delivery.id,
    delivery.name or "",
    delivery.digest or "",
    delivery.replay_of or "",
    delivery.defect or "",
    delivery.properties
  ) .. delivery.body
end

---A delivery as it was when it was stored, less what its store has kept beside the message.
---@param routing_key string
---@param properties string
---@param body string
---@param depth integer How deep its headers may nest.
---@return table delivery
function Parked.restore(routing_key, properties, body, depth)
  -- Under this exchange's name, the headers of our copies are not read a second time.
  local delivery = {
    exchange = "parked",
    routing_key = routing_key,
    properties = properties,
    body = body,
    id = nil, -- These make room, so that the table need not grow as the pipeline fills it.
    digest = nil,
    consumer = nil,
    channel = nil,
    tag = nil,
  }
  Headers.read(delivery, depth)
  delivery.receipt_to = nil -- Its receipt was sent when it was parked.
  return delivery
end

---@param record string
---@param depth integer How deep its headers may nest.
---@return table delivery One that is damaged has a `defect`, and the whole record as its body.
function Parked.read(record, depth)
  local ok, format, copied, round, routing_key, id, name, digest, replay_of, defect, properties, rest =
    pcall(string.unpack, LAYOUT, record)
  if not ok or format ~= FORMAT then
    return { routing_key = "", properties = "\0\0", body = record, defect = "its parked record is corrupt" }
  end
  local delivery = Parked.restore(routing_key, properties, record:sub(rest), depth)
  delivery.id, delivery.digest, delivery.copied = id, digest ~= "" and digest or nil, copied == 1 or nil
  delivery.name, delivery.round = name ~= "" and name or nil, round > 0 and round or nil
  delivery.replay_of, delivery.defect = replay_of ~= "" and replay_of or nil, defect ~= "" and defect or nil
  return delivery
end

return Parked
