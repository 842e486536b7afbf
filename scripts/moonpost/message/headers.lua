-- The properties of messages, and the headers that Moonpost adds to them: on a new send, and on a copy of a delivery.

local Parcel = require "moonpost.message.parcel"
local amqp = require("moonpost.native").amqp
local text = require "moonpost.text"
local trace_context = require "moonpost.trace_context"

local char = string.char

local PERSISTENT, PARENT_SIZE = 2, trace_context.SIZE
-- A copy's properties must leave room in a frame for what the broker adds on the way through a wait queue.
local MAX_PROPERTIES = 120000

local OURS = "x-moonpost-"
local ROUTING_KEY, ROUND, REPLAY_OF = OURS .. "routing-key", OURS .. "round", OURS .. "replay-of"
local WRAPPED, RECEIPT_TO, ROUTE = OURS .. "wrapped", OURS .. "receipt-to", OURS .. "route"
local KEY, ITEM = OURS .. "key", OURS .. "item"
local SPRING_ID = "spring_returned_message_correlation"

local Headers = {}

Headers.MAX_PROPERTIES = MAX_PROPERTIES

---Headers that the broker would act on, or that describe one hop and not the message.
---@param name string
---@return boolean
local function transient(name)
  return text.starts(name, OURS)
    or name:find "^x%-%a+%-death%-" ~= nil
    or name == "x-death"
    or name == "x-delivery-count"
    or name == "x-acquired-count"
    or name == "CC"
    or name == "BCC"
end

---By content type: the properties of a message that has no others, up to the id, which comes last. With a traceparent
---they are in two parts, which lie around it.
---@type table<string, string>, table<string, string>, table<string, string>
local PLAIN, BEFORE_PARENT, AFTER_PARENT = {}, {}, {}
for _, content_type in ipairs { "application/json", "text/plain", "application/octet-stream" } do
  local properties = { message_id = "", content_type = content_type, delivery_mode = PERSISTENT }
  PLAIN[content_type] = assert(amqp.encode_properties(properties)):sub(1, -2)
  properties.headers = { traceparent = ("#"):rep(PARENT_SIZE) }
  BEFORE_PARENT[content_type], AFTER_PARENT[content_type] =
    assert(amqp.encode_properties(properties)):match "^(.-)#+(.*).$"
end

---The properties of a new message that needs no more than these.
---@param id string Of at most 255 bytes.
---@param content_type string One that `outgoing.body` gives.
---@param context? moonpost.TraceContext
---@return string? encoded Nil if there is `tracestate` or `baggage`.
function Headers.plain(id, content_type, context)
  if not context then
    return PLAIN[content_type] .. char(#id) .. id
  elseif #context == PARENT_SIZE then
    return BEFORE_PARENT[content_type] .. context .. AFTER_PARENT[content_type] .. char(#id) .. id
  end
end

---The properties of a new message.
---@param id string
---@param content_type string
---@param headers? table
---@param extra? moonpost.Properties
---@param depth? integer
---@return string? encoded
---@return string? reason
function Headers.encode(id, content_type, headers, extra, depth)
  local properties = { message_id = id, content_type = content_type, delivery_mode = PERSISTENT, headers = headers }
  if extra then
    for name, value in pairs(extra) do
      properties[name] = value
    end
  end
  local encoded, reason = amqp.encode_properties(properties, depth)
  if encoded and #encoded > MAX_PROPERTIES then
    return nil, ("they take %d bytes, and the limit is %d"):format(#encoded, MAX_PROPERTIES)
  end
  return encoded, reason
end

---The headers of a new message: the user's, less any that came along from a received one, plus ours.
---@param given? table
---@param context? moonpost.TraceContext
---@param route string
---@param receipt_to? string
---@param key? string
---@return table?
function Headers.of_send(given, context, route, receipt_to, key)
  if not (given or context or receipt_to or key) then
    return nil
  end
  ---@type table<any, any>
  local headers = context and trace_context.headers(context, given) or {}
  headers[RECEIPT_TO], headers[ROUTE], headers[KEY] = receipt_to, receipt_to and route, key
  for name, value in pairs(given or {}) do
    if type(name) ~= "string" or not transient(name) then
      headers[name] = value
    end
  end
  return headers
end

---@param value any
---@param most? integer
---@return string?
local function short(value, most)
  return type(value) == "string" and value ~= "" and #value <= (most or 255) and value or nil
end

---Fills in what a delivery's properties say. A delivery whose properties won't decode gets a `defect`.
---@param delivery moonpost.Delivery
---@param depth integer
function Headers.read(delivery, depth)
  local id, more, traceparent, unsampled = amqp.peek(delivery.properties)
  delivery.id = id ~= "" and id or nil --[[@as any]]
  if not more then
    if traceparent then
      delivery.traceparent, delivery.unsampled = traceparent, unsampled
    end
    return
  end
  local properties, reason = amqp.decode_properties(delivery.properties, false, depth)
  local headers = properties and properties.headers or {}
  -- Our copies come through the default exchange. On any other way these headers were meant for another queue.
  if delivery.exchange == "" and type(headers[ROUTING_KEY]) == "string" and #headers[ROUTING_KEY] <= 255 then
    delivery.copied, delivery.routing_key, delivery.replay_of = true, headers[ROUTING_KEY], short(headers[REPLAY_OF])
    local round = headers[ROUND]
    delivery.round = math.type(round) == "integer" and round > 0 and round < 1 << 31 and round or nil
    local fields, inner, body = Parcel.read(headers[WRAPPED] and delivery.body or "")
    if fields and body then
      delivery.properties, delivery.body = inner, body
      properties, reason = amqp.decode_properties(inner, false, depth)
      headers = properties and properties.headers or {}
    end
  end
  if not properties then
    delivery.defect = "the properties cannot be read: " .. reason
    return
  end
  local spring_id = headers[SPRING_ID]
  delivery.id = delivery.id or (spring_id ~= "" and type(spring_id) == "string" and spring_id or nil)
  delivery.receipt_to, delivery.route = short(headers[RECEIPT_TO]), short(headers[ROUTE])
  delivery.item = headers[ITEM] and short(headers[ITEM], 300)
  delivery.key = headers[KEY] ~= "" and headers[KEY] or nil
  delivery.key = math.type(delivery.key) == "integer" and tostring(delivery.key) or delivery.key
  delivery.traceparent = trace_context.read(headers)
  delivery.decoded = properties
end

---Properties as users see them: always with `headers`, and without those that our own hops have added.
---@param properties moonpost.Properties?
---@return moonpost.Properties
function Headers.visible(properties)
  properties = properties or {}
  local headers = properties.headers or {}
  local copied = headers[ROUTING_KEY] ~= nil
  for name in pairs(headers) do
    if text.starts(name, OURS) or (copied and transient(name)) then
      headers[name] = nil
    end
  end
  properties.headers = headers
  return properties
end

---A received message, addressed to one queue again. The body and all that the sender meant stay as they are.
---@param message { id: string?, routing_key: string, properties: string, body: string, round: integer?, replay_of: string? }
---@param queue string
---@return moonpost.Envelope
function Headers.copy(message, queue)
  ---@type table<string, any>
  local ours = { [ROUTING_KEY] = message.routing_key, [ROUND] = message.round, [REPLAY_OF] = message.replay_of }
  local id = short(message.id)
  local properties, encoded = amqp.decode_properties(message.properties, true), nil
  if properties then
    local headers = {}
    for name, value in pairs(properties.headers or {}) do
      if name == RECEIPT_TO or name == ROUTE or name == KEY or name == ITEM or not transient(name) then
        headers[name] = value
      end
    end
    for name, value in pairs(ours) do
      headers[name] = value
    end
    -- The broker checks `user_id` against our own login, and would let `expiration` end the message.
    properties.user_id, properties.expiration, properties.delivery_mode = nil, nil, PERSISTENT
    properties.message_id, properties.headers = short(properties.message_id) or id, headers
    encoded = amqp.encode_properties(properties)
  end
  local body = message.body
  if not encoded or #encoded > MAX_PROPERTIES then
    ours[WRAPPED] = true
    encoded = amqp.encode_properties { message_id = id, delivery_mode = PERSISTENT, headers = ours }
    body = Parcel.write({}, message.properties, body)
  end
  return { exchange = "", routing_key = queue, properties = encoded, body = body }
end

---@param properties moonpost.Properties
---@return string? key That it was sent with.
function Headers.key(properties)
  return short((properties.headers or {})[KEY])
end

---@param properties string Encoded.
---@return moonpost.TraceContext?
function Headers.context(properties)
  local decoded = amqp.decode_properties(properties, false, 255)
  return trace_context.read(decoded and decoded.headers or {})
end

---@param properties string Encoded.
---@return string? id Of the trace that the message is in.
function Headers.trace_id(properties)
  return trace_context.id(Headers.context(properties))
end

---@param properties string Encoded, of a new message.
---@param mark string See message/item.lua.
---@return string properties
function Headers.mark_item(properties, mark)
  local decoded = assert(amqp.decode_properties(properties, true))
  decoded.headers = decoded.headers or {}
  decoded.headers[ITEM] = mark
  return (assert(amqp.encode_properties(decoded)))
end

---@param properties string Encoded.
---@return any mark That of a gather's item.
function Headers.item(properties)
  return ((amqp.decode_properties(properties, false, 255) or {}).headers or {})[ITEM]
end

---@param properties moonpost.Properties
---@return boolean copied Whether `Headers.copy` made the message.
function Headers.is_copy(properties)
  return (properties.headers or {})[ROUTING_KEY] ~= nil
end

---@param delivery moonpost.Delivery
---@return boolean whole Whether a copy would show a handler all that this delivery does.
function Headers.copies_whole(delivery)
  local properties = amqp.decode_properties(delivery.properties, false, 255) or {}
  return delivery.copied or not (properties.user_id or properties.expiration or (properties.headers or {})["x-death"])
end

return Headers
