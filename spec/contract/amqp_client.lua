-- Speaks AMQP method by method over a socket of either realm, on channel 1.

local amqp = require("moonpost.native").amqp
local support = require "spec.support"

local Client = {}
Client.__index = Client

function Client.connect(connect, heartbeat)
  local peer = connect "amqp"
  local self = setmetatable({ peer = peer, socket = peer.socket }, Client)
  self.start = self:expect "connection.start"
  self.socket:send(0, "connection.start-ok", {
    client_properties = { capabilities = { consumer_cancel_notify = true, ["connection.blocked"] = true } },
    mechanism = "PLAIN",
    response = "\0guest\0guest",
    locale = "en_US",
  })
  self.tune = self:expect "connection.tune"
  self.socket:send(0, "connection.tune-ok", { channel_max = 8, frame_max = 131072, heartbeat = heartbeat })
  self.socket:send(0, "connection.open", { virtual_host = "/" })
  self:expect "connection.open-ok"
  self:open()
  return self
end

function Client:open()
  self:call "channel.open"
  self:call "confirm.select"
end

function Client:expect(method)
  local event = self.peer:event()
  if event[3] ~= method then
    error(("expected %s, and got %s %s %s"):format(method, event[1], event[3], ((event[4] or {}).reply_text or "")), 2)
  end
  return event[4]
end

function Client:call(method, fields)
  assert(self.socket:send(1, method, fields))
  return self:expect(method .. "-ok")
end

-- Sends a method, if one is given, and returns the text and the fields with which the broker closes the channel.
function Client:refused(method, fields)
  assert(not method or self.socket:send(1, method, fields))
  local close = self:expect "channel.close"
  self.socket:send(1, "channel.close-ok")
  self:open()
  return close.reply_text, close
end

function Client:queue(arguments, name)
  name = name or support.name "contract"
  return self:call("queue.declare", { queue = name, durable = true, arguments = arguments }).queue
end

function Client:exchange(kind)
  local name = support.name "contract"
  self:call("exchange.declare", { exchange = name, type = kind })
  return name
end

function Client:depth(queue)
  return self:call("queue.declare", { queue = queue, passive = true }).message_count
end

function Client:send(exchange, routing_key, body, properties)
  assert(self.socket:publish(1, exchange, routing_key, assert(amqp.encode_properties(properties or {})), body))
end

-- "confirmed", "nacked" or "returned".
function Client:publish(...)
  self:send(...)
  local first = self.peer:event()
  local confirm = first[1] == "return" and self.peer:event() or first
  assert(confirm[1] == "confirm", confirm[3])
  return not confirm[5] and "nacked" or first == confirm and "confirmed" or "returned"
end

-- The next delivery, or nil for "basic.get-empty".
function Client:delivery()
  local kind, _, tag, redelivered, exchange, routing_key, properties, body, consumer = table.unpack(self.peer:event())
  if tag == "basic.get-empty" then
    return nil
  end
  assert(kind == "deliver" or kind == "get", tag)
  return {
    tag = tag,
    redelivered = redelivered,
    exchange = exchange,
    routing_key = routing_key,
    properties = assert(amqp.decode_properties(properties)),
    body = body,
    consumer = consumer,
  }
end

-- Waits until the queue has a message.
function Client:get(queue)
  return support.eventually(function()
    self.socket:send(1, "basic.get", { queue = queue })
    return self:delivery() or false
  end)
end

return Client.connect
