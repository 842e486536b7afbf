-- The host's two kinds of socket over a link. They check and copy what they are given, as encoding it would.

local amqp = require("moonpost.native").amqp
local json = require("moonpost.native").json

local MAX_NAME = 255
-- A frame's header and end byte, then a content header's class, weight and size.
local HEADER_OVERHEAD = 8 + 12

local sockets = {}

---@class moonpost.testing.Socket
---@field link moonpost.testing.Link
---@field frame_max? integer

---@return table class
local function socket_class()
  local class = {}
  class.__index = class

  ---@param self moonpost.testing.Socket
  function class.next(self)
    return self.link:read()
  end

  ---@param self moonpost.testing.Socket
  function class.traffic(self)
    return self.link:traffic()
  end

  ---@param self moonpost.testing.Socket
  function class.close(self)
    self.link:flush()
    self.link:abandon()
  end

  return class
end

local RedisSocket, AmqpSocket = socket_class(), socket_class()

---A command as Redis receives it.
---@param command (string|number)[]
---@return string[]
function sockets.words(command)
  local words = {}
  for index = 1, math.max(#command, 1) do
    local word = command[index]
    if type(word) == "string" then
      words[index] = word
    elseif type(word) == "number" then
      words[index] = tostring(math.tointeger(word) or json.encode(word) or word)
    else
      error(("word %d of a Redis command is a %s, not a string or a number"):format(index, type(word)), 3)
    end
  end
  return words
end

---@param words string[]
---@return integer bytes
function sockets.size(words)
  local bytes = 0
  for index = 1, #words do
    bytes = bytes + #words[index]
  end
  return bytes
end

---@param command (string|number)[]
---@param most? integer
---@return integer? bytes
function RedisSocket:send(command, most)
  local words = sockets.words(command)
  local bytes = sockets.size(words)
  if bytes <= (most or bytes) then
    self.link:write(words)
    return bytes
  end
end

---@param channel integer
---@param method string
---@param fields? table
---@return boolean?, string?
function AmqpSocket:send(channel, method, fields)
  local copy = {}
  for name, value in pairs(fields or {}) do
    if type(value) == "table" then
      local bytes, reason = amqp.encode_table(value)
      if not bytes then
        return nil, reason
      end
      value = amqp.decode_table(bytes)
    elseif type(value) == "string" and #value > MAX_NAME and name ~= "response" then
      return nil, ("%s is longer than %d bytes"):format(name, MAX_NAME)
    end
    copy[name] = value
  end
  if method == "connection.tune-ok" then
    self.frame_max = copy.frame_max ~= 0 and copy.frame_max or nil
  end
  self.link:write { method, channel, copy }
  return true
end

---@param channel integer
---@param exchange string
---@param routing_key string
---@param properties string
---@param body string
---@return boolean?, string?
function AmqpSocket:publish(channel, exchange, routing_key, properties, body)
  assert(type(properties) == "string" and type(body) == "string", "properties and body must be strings")
  if #exchange > MAX_NAME or #routing_key > MAX_NAME then
    return nil, ("the exchange or the routing key is longer than %d bytes"):format(MAX_NAME)
  elseif self.frame_max and #properties + HEADER_OVERHEAD > self.frame_max then
    return nil, ("the properties do not fit a frame of %d bytes"):format(self.frame_max)
  end
  local message = { exchange = exchange, routing_key = routing_key, properties = properties, body = body }
  self.link:write { "basic.publish", channel, message }
  return true
end

---@param channel integer
---@param tag integer
---@param multiple boolean
function AmqpSocket:ack(channel, tag, multiple)
  self.link:write { "basic.ack", channel, { delivery_tag = tag, multiple = multiple } }
end

-- The link knows whether its client is alive; see `Link:watch_pulse`.
function AmqpSocket.heartbeat() end

---@param link moonpost.testing.Link
---@return moonpost.RedisSocket
function sockets.redis(link)
  return setmetatable({ link = link }, RedisSocket)
end

---@param link moonpost.testing.Link
---@return moonpost.AmqpSocket
function sockets.amqp(link)
  return setmetatable({ link = link }, AmqpSocket)
end

return sockets
