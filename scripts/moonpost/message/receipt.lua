-- A receipt tells a sender that uses check delivery that a consumer has settled its message. Receipts travel as JSON,
-- many to a message, and other programs may write them too.

local native = require "moonpost.native"
local text = require "moonpost.text"

local PROPERTIES = assert(native.amqp.encode_properties { content_type = "application/json", delivery_mode = 2 })

---@class moonpost.Receipt
---@field route string
---@field id string

local Receipt = {}

---@param queue string The sender's queue for receipts.
---@param consumer string As "app.consumer".
---@param deliveries moonpost.Delivery[]
---@return moonpost.Envelope
function Receipt.write(queue, consumer, deliveries)
  local receipts = {}
  for index, delivery in ipairs(deliveries) do
    receipts[index] = { route = text.utf8(delivery.route or delivery.routing_key), id = text.utf8(delivery.id) }
  end
  local body = assert(native.json.encode { consumer = consumer, receipts = receipts })
  return { exchange = "", routing_key = queue, properties = PROPERTIES, body = body }
end

---@param body string
---@return moonpost.Receipt[]?
---@return string consumer Or the reason.
function Receipt.read(body)
  local given, reason = native.json.decode(body)
  if type(given) ~= "table" or type(given.consumer) ~= "string" or type(given.receipts) ~= "table" then
    return nil, reason or "it has no `consumer` and `receipts`"
  end
  for index, receipt in ipairs(given.receipts) do
    local route = type(receipt) == "table" and receipt.route
    if type(route) ~= "string" or #route > 255 or type(receipt.id) ~= "string" then
      return nil, ("receipt %d has no `route` and `id` as strings"):format(index)
    end
  end
  return given.receipts, given.consumer
end

return Receipt
