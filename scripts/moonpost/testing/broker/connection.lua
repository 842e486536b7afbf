-- A connection to the in-memory broker: the handshake, its channels, errors and being blocked.

local Channel = require "moonpost.testing.broker.channel"
local list = require "moonpost.testing.list"
local refusal = require "moonpost.testing.broker.refusal"
local text = require "moonpost.text"

---The class and method ids by which a close names its cause.
local IDS = {
  ["channel.open"] = { 20, 10 },
  ["exchange.declare"] = { 40, 10 },
  ["exchange.delete"] = { 40, 20 },
  ["queue.declare"] = { 50, 10 },
  ["queue.bind"] = { 50, 20 },
  ["queue.purge"] = { 50, 30 },
  ["queue.delete"] = { 50, 40 },
  ["basic.qos"] = { 60, 10 },
  ["basic.consume"] = { 60, 20 },
  ["basic.publish"] = { 60, 40 },
  ["basic.get"] = { 60, 70 },
  ["basic.ack"] = { 60, 80 },
  ["basic.reject"] = { 60, 90 },
  ["basic.nack"] = { 60, 120 },
}

---@class moonpost.testing.Connection: moonpost.testing.Session
---@field broker moonpost.testing.Broker
---@field link moonpost.testing.Link
---@field user string
---@field capabilities table<string, boolean>
---@field private channels table<integer, moonpost.testing.Channel>
---@field private open moonpost.testing.Channel[]
---@field private unread? table[] What has arrived since it was blocked.
---@field private closing? boolean
local Connection = {}
Connection.__index = Connection

---@param broker moonpost.testing.Broker
---@param link moonpost.testing.Link
---@return moonpost.testing.Connection
function Connection.new(broker, link)
  local self = setmetatable({ broker = broker, link = link, capabilities = {}, channels = {}, open = {} }, Connection)
  self:say(0, "connection.start", {
    version_major = 0,
    version_minor = 9,
    mechanisms = "PLAIN AMQPLAIN",
    locales = "en_US",
    server_properties = {
      product = "RabbitMQ",
      version = broker.version,
      cluster_name = "rabbit@" .. broker.address.host,
      capabilities = {
        publisher_confirms = true,
        consumer_cancel_notify = true,
        authentication_failure_close = true,
        per_consumer_qos = true,
        ["basic.nack"] = true,
        ["connection.blocked"] = true,
      },
    },
  })
  return self
end

---@param channel integer
---@param method string
---@param fields? table
function Connection:say(channel, method, fields)
  self.link:emit { "method", channel, method, fields or {} }
end

---@private
---@param method string
---@param fields table
function Connection:negotiate(method, fields)
  if method == "connection.start-ok" then
    self.user = (fields.response or ""):match "^[^\0]*\0([^\0]*)" or "guest"
    self.capabilities = (fields.client_properties or {}).capabilities or {}
    self:say(0, "connection.tune", { channel_max = 2047, frame_max = 131072, heartbeat = 60 })
  elseif method == "connection.tune-ok" then
    self.heartbeat = fields.heartbeat ~= 0 and fields.heartbeat or nil
  elseif method == "connection.open" then
    self:say(0, "connection.open-ok", { known_hosts = "" })
  elseif method == "connection.close" then
    self:say(0, "connection.close-ok")
    self.link:hang_up()
  elseif method == "connection.close-ok" then
    self.link:hang_up()
  else
    refusal.lack(self.broker, ("the method %s on channel 0"):format(method))
  end
end

---@private
---@param method string
---@param number integer
---@param fields table
function Connection:handle(method, number, fields)
  local channel = self.channels[number]
  if number == 0 then
    self:negotiate(method, fields)
  elseif self.closing or (not channel and method == "channel.close-ok") then
    return
  elseif not channel then
    if method ~= "channel.open" then
      refusal.raise(504, "expected 'channel.open'")
    end
    channel = Channel.new(self, number)
    self.channels[number], self.open[#self.open + 1] = channel, channel
    self:say(number, "channel.open-ok", { channel_id = "" })
  elseif method == "channel.close" or method == "channel.close-ok" then
    self.channels[number] = nil
    list.remove(self.open, channel)
    channel:close()
    if method == "channel.close" then
      self:say(number, "channel.close-ok")
    end
  elseif channel.closing then
    return
  elseif method == "channel.open" then
    refusal.raise(504, "second 'channel.open' seen")
  else
    channel:receive(method, fields)
  end
end

---@param request table The method, the channel and the fields.
function Connection:receive(request)
  local method, number = request[1], request[2]
  if self.broker.alarm and method == "basic.publish" and not self.unread then
    self.unread = {}
    if self.capabilities["connection.blocked"] then
      self:say(0, "connection.blocked", { reason = self.broker.alarm })
    end
  end
  if self.unread then
    self.unread[#self.unread + 1] = request
    return
  end
  local ok, fields = pcall(self.handle, self, method, number, request[3])
  if ok then
    return
  elseif type(fields) ~= "table" or not fields.reply_code then
    error(fields, 0)
  end
  fields.class_id, fields.method_id = table.unpack(IDS[method] or { 0, 0 })
  if fields.reply_code >= 500 then
    self:close()
    self:say(0, "connection.close", fields)
  else
    self.channels[number].closing = true
    self.channels[number]:close()
    self:say(number, "channel.close", fields)
  end
end

function Connection:unblock()
  local unread = self.unread
  self.unread = nil
  if unread and self.capabilities["connection.blocked"] then
    self:say(0, "connection.unblocked")
  end
  for _, request in ipairs(unread or {}) do
    self:receive(request)
  end
end

function Connection:close()
  self.closing = true
  for _, channel in ipairs(self.open) do
    channel:stop_consuming()
  end
  for _, channel in ipairs(self.open) do
    channel:close()
  end
  local owned = {}
  for name, queue in pairs(self.broker.queues) do
    owned[name] = queue.owner == self or nil
  end
  for _, name in ipairs(text.keys(owned)) do
    self.broker:delete_queue(name)
  end
end

return Connection
