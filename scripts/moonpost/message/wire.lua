-- What Moonpost puts into messages and stored records: its headers, outbox records, and parcels.

local native = require "moonpost.native"
local text = require "moonpost.text"

local amqp, digest, char, pack = native.amqp, native.digest, string.char, string.pack

local FORMAT = 1
local RECORD, PARCEL = ">BBI6s1s1s1s4s4", ">Bs4s4"
local PERSISTENT = 2
-- A copy's properties must leave room in a frame for what the broker adds on the way through a wait queue.
local MAX_PROPERTIES = 120000

local OURS = "x-moonpost-"
local ROUTING_KEY, ROUND, REPLAY_OF = OURS .. "routing-key", OURS .. "round", OURS .. "replay-of"
local WRAPPED, RECEIPT_TO, ROUTE = OURS .. "wrapped", OURS .. "receipt-to", OURS .. "route"
local SPRING_ID = "spring_returned_message_correlation"

---A message on its way out, and what an outbox record holds.
---@class moonpost.Envelope: moonpost.Publish
---@field route? string Absent on our own hops, which are tried until they succeed.
---@field id? string
---@field attempts? integer Publishes that the broker refused.
---@field at? number When it was accepted, in Unix seconds.
---@field extras? moonpost.Extras
---@field token? string
---@field bundle? moonpost.Bundle The record that it shares with others.
---@field partition? integer
---@field due? integer Milliseconds from now, or Unix milliseconds from 1e12 up. Absent: publish at once.
---@field deadline? number
---@field confirming? moonpost.Waiter

---@class moonpost.Extras
---@field check? { after: number[], expect: string[] } Check delivery, as the route stood at the send.
---@field hollow? boolean There is no copy of the data; the route's `resend` hook has it.
---@field round? integer How often this send has been replayed.
---@field failure? string The record that a confirm turns to `success`.
---@field table? string The message table that it came from.

local wire = {}

wire.MAX_PROPERTIES = MAX_PROPERTIES
wire.OWN_PROPERTIES =
  assert(amqp.encode_properties { delivery_mode = PERSISTENT, content_type = "application/x-moonpost" })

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

---By content type: the properties of a message that has no others, up to the id, which comes last.
---@type table<string, string>
local PLAIN = {}
for _, content_type in ipairs { "application/json", "text/plain", "application/octet-stream" } do
  local properties = { message_id = "", content_type = content_type, delivery_mode = PERSISTENT }
  PLAIN[content_type] = assert(amqp.encode_properties(properties)):sub(1, -2)
end

---The properties of a new message.
---@param id string
---@param content_type string
---@param headers? table
---@param extra? moonpost.Properties
---@param depth? integer
---@return string? encoded
---@return string? reason
function wire.properties(id, content_type, headers, extra, depth)
  if not (headers or extra) and PLAIN[content_type] and #id <= 255 then
    return PLAIN[content_type] .. char(#id) .. id
  end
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
---@param traceparent? string
---@param route string
---@param receipt_to? string
---@return table?
function wire.headers(given, traceparent, route, receipt_to)
  if not (given or traceparent or receipt_to) then
    return nil
  end
  local headers = { traceparent = traceparent, [RECEIPT_TO] = receipt_to, [ROUTE] = receipt_to and route }
  for name, value in pairs(given or {}) do
    if type(name) ~= "string" or not transient(name) then
      headers[name] = value
    end
  end
  return headers
end

---Fields, and a message's exact properties and body, as one string.
---@param fields table
---@param properties? string
---@param body? string
---@return string
function wire.parcel(fields, properties, body)
  return pack(PARCEL, FORMAT, assert(amqp.encode_table(fields)), properties or "") .. (body or "")
end

---@param bytes string
---@return table? fields
---@return string properties Or the reason.
---@return string? body
function wire.open_parcel(bytes)
  local ok, format, encoded, properties, rest = pcall(string.unpack, PARCEL, bytes)
  local fields = ok and format == FORMAT and amqp.decode_table(encoded)
  if not fields then
    return nil, "it is not in Moonpost's format " .. FORMAT
  end
  return fields, properties, bytes:sub(rest)
end

---Whether extras that came from outside this process hold a whole check.
---@param extras any
---@return boolean
function wire.has_check(extras)
  local check = type(extras) == "table" and math.type(extras.round or 0) == "integer" and extras.check
  for key, kind in pairs { after = "number", expect = "string" } do
    local list = type(check) == "table" and check[key]
    if type(list) ~= "table" or not list[1] then
      return false
    end
    for _, value in ipairs(list) do
      if type(value) ~= kind or (kind == "number" and not (value > 0 and value < 1e9)) then
        return false
      end
    end
  end
  return true
end

---@param envelope moonpost.Envelope
---@return string head Its record, up to the body.
local function record_head(envelope)
  return pack(
    RECORD,
    FORMAT,
    envelope.attempts or 0,
    ((envelope.at or 0) * 1000 + 0.5) // 1,
    envelope.route or "",
    envelope.exchange,
    envelope.routing_key,
    envelope.extras and assert(amqp.encode_table(envelope.extras)) or "",
    envelope.properties
  )
end

---@param envelope moonpost.Envelope
---@return string
function wire.record(envelope)
  return record_head(envelope) .. envelope.body
end

---@param envelopes moonpost.Envelope[]
---@return string bundle Their records, and then the size of each.
function wire.bundle(envelopes)
  local count, parts, sizes = #envelopes, {}, {}
  for index = 1, count do
    local head, body = record_head(envelopes[index]), envelopes[index].body
    parts[2 * index - 1] = head
    parts[2 * index], sizes[index] = body, #head + #body
  end
  parts[2 * count + 1] = pack(">" .. ("I4"):rep(count), table.unpack(sizes))
  return table.concat(parts)
end

---@param bytes string
---@return moonpost.Envelope?
---@return string? reason
function wire.open_record(bytes)
  local ok, format, attempts, at, route, exchange, routing_key, encoded, properties, rest =
    pcall(string.unpack, RECORD, bytes)
  local extras = ok and encoded ~= "" and amqp.decode_table(encoded) or nil
  local sound = extras
    and type(extras.failure or "") == "string"
    and math.type(extras.round or 0) == "integer"
    and (not extras.check or wire.has_check(extras))
    and amqp.encode_table(extras)
  if not ok or format ~= FORMAT or (encoded ~= "" and not sound) then
    return nil, "the outbox record is corrupt"
  elseif not amqp.decode_properties(properties, true, 255) then
    return nil, "the outbox record's properties are corrupt"
  end
  return {
    attempts = attempts,
    at = at / 1000,
    route = route ~= "" and route or nil,
    exchange = exchange,
    routing_key = routing_key,
    extras = extras,
    id = amqp.peek(properties),
    properties = properties,
    body = bytes:sub(rest),
  }
end

---@param value any
---@return string?
local function short(value)
  return type(value) == "string" and value ~= "" and #value <= 255 and value or nil
end

---Fills in what a delivery's properties say. A delivery whose properties won't decode gets a `defect`.
---@param delivery moonpost.Delivery
---@param depth integer
function wire.read(delivery, depth)
  local id, more = amqp.peek(delivery.properties)
  delivery.id = id ~= "" and id or nil --[[@as any]]
  if not more then
    return
  end
  local properties, reason = amqp.decode_properties(delivery.properties, false, depth)
  local headers = properties and properties.headers or {}
  -- Our copies come through the default exchange. On any other way these headers were meant for another queue.
  if delivery.exchange == "" and type(headers[ROUTING_KEY]) == "string" and #headers[ROUTING_KEY] <= 255 then
    delivery.routing_key, delivery.replay_of = headers[ROUTING_KEY], short(headers[REPLAY_OF])
    local round = headers[ROUND]
    delivery.round = math.type(round) == "integer" and round > 0 and round < 1 << 31 and round or nil
    local fields, inner, body = wire.open_parcel(headers[WRAPPED] and delivery.body or "")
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
  local traceparent = short(headers.traceparent)
  delivery.traceparent = traceparent and #traceparent == 55 and traceparent:match "^%x%x%-%x+%-%x+%-%x%x$" or nil
  delivery.decoded = properties
end

---Properties as users see them: always with `headers`, and without those that our own hops have added.
---@param properties moonpost.Properties?
---@return moonpost.Properties
function wire.visible(properties)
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
function wire.copy(message, queue)
  ---@type table<string, any>
  local ours = { [ROUTING_KEY] = message.routing_key, [ROUND] = message.round, [REPLAY_OF] = message.replay_of }
  local id = short(message.id)
  local properties, encoded = amqp.decode_properties(message.properties, true), nil
  if properties then
    local headers = {}
    for name, value in pairs(properties.headers or {}) do
      if name == RECEIPT_TO or name == ROUTE or not transient(name) then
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
    body = wire.parcel({}, message.properties, body)
  end
  return { exchange = "", routing_key = queue, properties = encoded, body = body }
end

---@param properties moonpost.Properties
---@return boolean copied Whether `wire.copy` made the message.
function wire.is_copy(properties)
  return (properties.headers or {})[ROUTING_KEY] ~= nil
end

---One of our own messages, for one of our own queues.
---@param queue string
---@param fields table
---@param properties? string
---@param body? string
---@return moonpost.Envelope
function wire.note(queue, fields, properties, body)
  return {
    exchange = "",
    routing_key = queue,
    properties = wire.OWN_PROPERTIES,
    body = wire.parcel(fields, properties, body),
  }
end

---@param routing_key string
---@param id string
---@return string digest A message's identity within one consumer.
function wire.identity(routing_key, id)
  return digest(char(#routing_key), routing_key, id)
end

---@param identity string What a consumer's `id` function returned.
---@return string digest
function wire.custom_identity(identity)
  return wire.identity("\0", identity)
end

return wire
