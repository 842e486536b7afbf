-- A plain AMQP client, with which a spec plays a foreign producer or an operator.

local connect = require "spec.support.socket"
local native = require "moonpost.native"
local servers = require "spec.support.servers"

local Client = {}
Client.__index = Client

function Client.connect(url)
  local socket, receive, parts = connect("amqp", url or servers.amqp_url())
  local self = setmetatable({ socket = socket, receive = receive }, Client)
  local vhost = native.url_decode(parts.path:sub(2))
  receive()
  socket:send(0, "connection.start-ok", {
    mechanism = "PLAIN",
    response = ("\0%s\0%s"):format(parts.user or "guest", parts.password or "guest"),
    locale = "en_US",
  })
  receive()
  socket:send(0, "connection.tune-ok", { channel_max = 1, frame_max = 131072 })
  socket:send(0, "connection.open", { virtual_host = vhost == "" and "/" or vhost })
  receive()
  self:open()
  return self
end

function Client:open()
  self:call "channel.open"
  self:call "confirm.select"
end

-- The next event. When the broker closes the channel this raises, and a new one is open for the next call.
function Client:event()
  local event = table.pack(self.receive())
  if event[1] == "method" and event[3]:find "%.close$" then
    if event[3] == "channel.close" then
      self.socket:send(1, "channel.close-ok")
      self:open()
    end
    error(event[4].reply_text, 0)
  end
  return table.unpack(event, 1, event.n)
end

-- Sends a method, such as `call("queue.delete", { queue = name })`, and returns the fields of the answer.
function Client:call(method, fields)
  assert(self.socket:send(1, method, fields))
  return (select(4, self:event()))
end

-- Waits for the confirm, and returns whether a queue took the message. It has no properties but those given.
function Client:publish(exchange, routing_key, body, properties)
  assert(self.socket:publish(1, exchange, routing_key, assert(native.amqp.encode_properties(properties or {})), body))
  local routed = self:event() ~= "return"
  if not routed then
    self:event()
  end
  return routed
end

-- Takes one message off a queue: `{ exchange, routing_key, redelivered, properties, body }`, or nil.
function Client:get(queue)
  self.socket:send(1, "basic.get", { queue = queue })
  local kind, _, tag, redelivered, exchange, routing_key, properties, body = self:event()
  if kind ~= "get" then
    return nil
  end
  self.socket:ack(1, tag, false)
  properties = assert(native.amqp.decode_properties(properties))
  return {
    exchange = exchange,
    routing_key = routing_key,
    redelivered = redelivered,
    properties = properties,
    body = body,
  }
end

-- How many messages are ready in a queue, and how many consumers it has. Raises if it does not exist.
function Client:depth(queue)
  local fields = self:call("queue.declare", { queue = queue, passive = true })
  return fields.message_count, fields.consumer_count
end

return Client.connect
