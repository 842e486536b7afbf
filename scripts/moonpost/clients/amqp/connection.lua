-- One connection to one broker: the handshake, heartbeats, blocked notices, and handing frames to their channels.

local Channel = require "moonpost.clients.amqp.channel"
local endpoints = require "moonpost.clients.endpoints"
local errors = require "moonpost.errors"
local task = require "moonpost.async.task"

local HANDSHAKE_SECONDS, CLOSE_SECONDS, HEARTBEAT_SECONDS, FRAME_MAX, CHANNEL_MAX = 5, 2, 10, 131072, 2047
local CONNECTION_FORCED, ACCESS_REFUSED, NOT_ALLOWED = 320, 403, 530

-- The broker sends these notices only to a client that asks for them.
local CAPABILITIES = {
  ["authentication_failure_close"] = true,
  ["basic.nack"] = true,
  ["connection.blocked"] = true,
  ["consumer_cancel_notify"] = true,
  ["publisher_confirms"] = true,
}

---@class moonpost.AmqpConnection
---@field loop moonpost.Loop
---@field socket moonpost.AmqpSocket
---@field label string
---@field endpoint moonpost.Endpoint
---@field mistake? { reply_code: integer, reply_text: string } The broker closed it over something that was sent on it.
---@field server table What the broker says of itself, such as `version`.
---@field closed? moonpost.Error
---@field blocked? string Why the broker has stopped reading what we publish.
---@field bytes integer Of the deliveries that its channels have not settled.
---@field on_weight? fun(bytes: integer): boolean Hears that unsettled deliveries take more or fewer bytes, and says whether that is too many.
---@field full? boolean It reads nothing until deliveries are settled, so the broker has to wait.
---@field on_change? fun() After it closed, or was blocked or unblocked.
---@field package weighed integer What `on_weight` has heard of `bytes`.
---@field package id integer
---@field package channels table<integer, moonpost.Channel>
---@field package channel_max integer
---@field package control moonpost.Waiter
---@field package pulse? moonpost.Timer
---@field package interval number
---@field package received integer
---@field package silent integer
---@field package opened? boolean
local Connection = {}
Connection.__index = Connection

---@return integer major 0 if the broker does not say.
function Connection:major_version()
  return math.tointeger(tonumber(tostring(self.server.version):match "^%d+" or "")) or 0
end

---@param reason string
---@param code? string
function Connection:drop(reason, code)
  if self.closed then
    return
  end
  local verb = code == "refused" and "refused the login" or "is unavailable"
  local refusal = endpoints.tls_refusal(reason, "MOONPOST_AMQP_URL")
  if refusal then
    verb, reason, code = "cannot be used", refusal, "refused"
  end
  self.closed = errors.new(code or "unavailable", ("RabbitMQ at %s %s: %s"):format(self.label, verb, reason))
  self.socket:close()
  self.loop:unwatch(self.id)
  if self.pulse then
    self.pulse:cancel()
  end
  task.wake(self.control)
  if self.on_change then
    self.on_change()
  end
  for number = 1, self.channel_max do
    if self.channels[number] then
      self.channels[number]:ended(self.closed)
    end
  end
end

---@package
---@param name string
---@param fields table
function Connection:on_control(name, fields)
  if name == "connection.close" then
    self.socket:send(0, "connection.close-ok")
    local code = fields.reply_code
    -- A limit on connections has the same code as a vhost that is not ours, so only the broker's text tells them apart.
    local limited = code == NOT_ALLOWED and fields.reply_text:find "connection limit %(%d+%) is reached"
    if not (self.opened or limited) and (code == ACCESS_REFUSED or code == NOT_ALLOWED) then
      self:drop(fields.reply_text .. " (check the user, password and vhost in MOONPOST_AMQP_URL)", "refused")
    else
      self.mistake = self.opened and code ~= CONNECTION_FORCED and fields or nil
      self:drop(fields.reply_text)
    end
  elseif name == "connection.blocked" or name == "connection.unblocked" then
    self.blocked = name == "connection.blocked" and fields.reason or nil
    if self.on_change then
      self.on_change()
    end
  else
    task.wake(self.control, fields)
  end
end

---@package
---@param channel moonpost.Channel
---@param name string
---@param fields table
function Connection:on_method(channel, name, fields)
  if name == "channel.close" then
    self.socket:send(channel.number, "channel.close-ok")
    -- If our own close crossed this one, the number stays taken until the broker has answered that too.
    self.channels[channel.number] = channel.closed and channel or nil
    channel:ended(errors.new("refused", fields.reply_text, { reply_code = fields.reply_code }))
  elseif name == "channel.close-ok" then
    self.channels[channel.number] = nil
  elseif name ~= "basic.cancel" then
    channel:answered(fields)
  elseif channel.on_cancel then
    channel.on_cancel()
  end
end

---Tells `on_weight` how `bytes` has changed. Of many channels that change it together, only the first has anything to tell.
function Connection:weigh()
  local change, was_full = self.bytes - self.weighed, self.full
  if change == 0 then
    return
  end
  self.weighed = self.bytes
  self.full = self.on_weight and self.on_weight(change)
  if was_full and not self.full then
    self.loop:defer(self.pull, self)
  end
end

---@package
function Connection:pull()
  local socket, channels, receivers = self.socket, self.channels, {}
  while not (self.closed or self.full) do
    local event, number, a, b, c, d, e, f = socket:next()
    local channel = channels[number]
    if event == "deliver" or event == "get" then
      if channel and channel:received(a, b, c, d, e, f) then
        receivers[#receivers + 1] = channel
      end
    elseif not event then
      break
    elseif event == "closed" then
      self:drop(number)
    elseif event == "method" and number == 0 then
      self:on_control(a, b)
    elseif event == "method" and channel then
      self:on_method(channel, a, b)
    elseif event == "confirm" and channel and not channel.closed then
      channel.on_confirm(a, b, c)
    elseif event == "return" and channel and not channel.closed then
      channel.on_return(a, b, c, d, e)
    end
  end
  for index = 1, #receivers do
    receivers[index]:hand_over()
  end
  self:weigh()
end

---Runs four times per heartbeat. It counts beats, not seconds, so that a pause of ours is not taken for silence.
---@package
function Connection:beat()
  local received = self.socket:traffic()
  self.silent, self.received = (received > self.received or self.full) and 0 or self.silent + 1, received
  if self.silent >= 7 then
    return self:drop "it has been silent for two heartbeats"
  end
  self.socket:heartbeat()
  self.pulse = self.loop:poll(self.interval, self.beat, self)
end

---@package
---@param method? string
---@param fields? table
---@return table? answer
function Connection:converse(method, fields)
  if method and not self.closed then
    local sent, reason = self.socket:send(0, method, fields)
    if not sent then
      self:drop(tostring(reason), "refused")
    end
  end
  local answer = not self.closed and task.wait(self.control, HANDSHAKE_SECONDS) or nil
  if not answer then
    self:drop(("no AMQP handshake within %ds"):format(HANDSHAKE_SECONDS))
  end
  return not self.closed and answer or nil
end

---@package
---@param endpoint moonpost.Endpoint
---@param name string
---@return boolean?
function Connection:handshake(endpoint, name)
  local start = self:converse()
  local tune = start
    and self:converse("connection.start-ok", {
      client_properties = { product = "Moonpost", connection_name = name, capabilities = CAPABILITIES },
      mechanism = "PLAIN",
      response = "\0" .. endpoint.user .. "\0" .. endpoint.password,
      locale = "en_US",
    })
  if not (start and tune) then
    return nil
  end
  local heartbeat = endpoint.heartbeat or HEARTBEAT_SECONDS
  self.server, self.interval = start.server_properties or {}, heartbeat / 4
  self.channel_max = tune.channel_max > 0 and math.min(tune.channel_max, CHANNEL_MAX) or CHANNEL_MAX
  local frame_max = tune.frame_max > 0 and math.min(tune.frame_max, FRAME_MAX) or FRAME_MAX
  self.socket:send(
    0,
    "connection.tune-ok",
    { channel_max = self.channel_max, frame_max = frame_max, heartbeat = heartbeat }
  )
  self.opened = self:converse("connection.open", { virtual_host = endpoint.vhost }) ~= nil
  if self.opened and heartbeat > 0 then
    self:beat()
  end
  return self.opened
end

---@param loop moonpost.Loop
---@param endpoint moonpost.Endpoint
---@param name string Shown in the broker's list of connections.
---@return moonpost.AmqpConnection?
---@return moonpost.Error? err Of code "refused" if trying again will not help.
function Connection.open(loop, endpoint, name)
  local self = setmetatable({
    loop = loop,
    label = endpoints.label(endpoint),
    endpoint = endpoint,
    channels = {},
    channel_max = 0,
    bytes = 0,
    weighed = 0,
    control = {},
    received = 0,
    silent = 0,
  }, Connection)
  self.id = loop:watch(function()
    self:pull()
  end)
  self.socket = loop.host.amqp.connect(self.id, endpoint)
  if not self:handshake(endpoint, name) then
    return nil, self.closed
  end
  return self
end

---Opens a channel. It does not wait: the broker takes a channel's methods in order.
---@return moonpost.Channel?
---@return moonpost.Error?
function Connection:channel()
  for number = 1, self.closed and 0 or self.channel_max do
    if not self.channels[number] then
      local channel = Channel.new(self, number)
      self.channels[number] = channel
      channel:post "channel.open"
      return channel
    end
  end
  return nil, self.closed or errors.new("limit", ("all %d channels are in use"):format(self.channel_max))
end

---Says goodbye and waits briefly for the answer, which shows that the broker has read our last acks.
function Connection:close()
  if not self.closed and not self.blocked then
    for number = 1, self.channel_max do
      if self.channels[number] then
        self.channels[number]:flush_acks()
      end
    end
    self.socket:send(0, "connection.close", { reply_code = 200 })
    task.wait(self.control, CLOSE_SECONDS)
  end
  self:drop "the connection was closed"
end

return Connection
