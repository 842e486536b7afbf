-- The answer to a caller that has set `reply_to`.

local Envelope = require "moonpost.message.envelope"
local Headers = require "moonpost.message.headers"
local amqp = require("moonpost.native").amqp
local errors = require "moonpost.errors"
local outgoing = require "moonpost.message.outgoing"

local reply = {}

---@param origin moonpost.Origin
---@param app moonpost.AppSpec
---@param request string The encoded properties of the caller's message.
---@param data any
---@param traceparent? string
---@return moonpost.Envelope? envelope Nil if nobody asked for an answer.
function reply.envelope(origin, app, request, data, traceparent)
  local asked = amqp.decode_properties(request, false, 255) or {}
  local body, content_type = outgoing.body(app, data)
  if (asked.reply_to or "") == "" then
    return nil
  end
  local tracer, sampled, parent = origin.tracer, nil, nil
  if tracer then
    traceparent, sampled, parent = tracer:enter(traceparent)
  end
  local id, headers = origin.ids:uuid(), Headers.of_send(nil, traceparent, Envelope.REPLY)
  local properties, reason = Headers.encode(id, content_type, headers, { correlation_id = asked.correlation_id })
  local envelope = {
    route = Envelope.REPLY,
    exchange = "",
    routing_key = asked.reply_to,
    optional = true,
    id = id,
    at = origin.host.time(),
    properties = properties or errors.raise("invalid", "the reply cannot be sent: %s", reason),
    body = body,
  }
  if sampled then
    ---@cast tracer moonpost.Tracer
    tracer:sending(envelope, traceparent --[[@as string]], parent)
  end
  return envelope
end

---@param record moonpost.FailureRecord
---@return moonpost.RouteSpec? route On which it is replayed, if it is a reply that the broker refused.
function reply.route(record)
  local route = { name = Envelope.REPLY, exchange = "", routing_key = record.routing_key } --[[@as any]]
  return record.route == Envelope.REPLY and record.routing_key and route or nil
end

return reply
