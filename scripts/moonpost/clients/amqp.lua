-- Keeps one connection to the broker open, going round its addresses with backoff.

local Connection = require "moonpost.clients.amqp.connection"
local Link = require "moonpost.clients.link"
local endpoints = require "moonpost.clients.endpoints"
local errors = require "moonpost.errors"

---@class moonpost.Amqp
---@field link moonpost.Link
---@field connection? moonpost.AmqpConnection While one is open.
---@field closed? boolean
---@field for_users? boolean It carries users' own calls, so a connection that is closed over one of them is no outage.
---@field on_weight? fun(bytes: integer): boolean For each of its connections.
---@field private loop moonpost.Loop
---@field private endpoints moonpost.Endpoint[]
---@field private title string
---@field private started? boolean
local Amqp = {}
Amqp.__index = Amqp

---Connects on first use.
---@param loop moonpost.Loop
---@param log moonpost.Log
---@param brokers moonpost.Endpoint[]
---@param name string
---@param owner string Who we are, for the broker's list of connections.
---@return moonpost.Amqp
function Amqp.new(loop, log, brokers, name, owner)
  local link = Link.new(loop, log, name)
  return setmetatable({ loop = loop, endpoints = brokers, link = link, title = owner .. " " .. name }, Amqp)
end

---@private
---@param connection moonpost.AmqpConnection
function Amqp:hold(connection)
  local link = self.link
  connection.on_weight = self.on_weight
  function connection.on_change()
    self.connection = not connection.closed and connection or nil
    if self.closed or (self.for_users and connection.mistake) then
      link.changed:notify_all()
    elseif connection.closed then
      link:fail(connection.closed)
    elseif connection.blocked then
      local message = ("RabbitMQ at %s has blocked publishers: %s"):format(connection.label, connection.blocked)
      link:fail(errors.new("unavailable", message, { blocked = true }))
    else
      link:recover()
    end
  end
  connection.on_change()
  link.changed:notify_all() -- After a user's mistake the link has not failed, so it has no recovery to announce.
  while not connection.closed do
    link.changed:wait()
  end
end

---@private
function Amqp:maintain()
  local count, failures = #self.endpoints, 0
  local turn = self.loop.host.random(1):byte() % count
  while not self.closed do
    local connection, err, failure
    for _ = 1, count do
      turn = turn % count + 1
      connection, failure = Connection.open(self.loop, self.endpoints[turn], self.title)
      if connection then
        break
      end
      err = endpoints.graver(err, failure)
    end
    if connection and self.closed then
      connection:close()
    elseif connection then
      local opened_at = self.loop.now()
      self:hold(connection)
      failures = (self.loop.now() - opened_at > 5 or (self.for_users and connection.mistake)) and 0 or failures
    elseif not self.closed then
      self.link:fail(err --[[@as moonpost.Error]])
    end
    failures = failures + 1
    self.link:back_off(failures)
  end
end

function Amqp:start()
  if not self.started then
    self.started = true
    self.loop:spawn(self.maintain, self)
  end
end

---Waits for a connection.
---@param seconds number With 0, it waits for the very first try only.
---@return moonpost.AmqpConnection?
---@return moonpost.Error?
function Amqp:await(seconds)
  self:start()
  local link = self.link
  while not (link.tried or self.closed) do
    link.changed:wait()
  end
  if not self.connection and seconds > 0 then
    link.changed:await(function()
      return self.connection or self.closed
    end, seconds)
  end
  if not self.connection then
    return nil, link.trouble or errors.new("unavailable", "the connection to RabbitMQ was closed")
  end
  return self.connection
end

---Waits for a connection, and opens a channel on it.
---@param seconds number As for `await`.
---@return moonpost.Channel?
---@return moonpost.Error?
function Amqp:channel(seconds)
  local connection, err = self:await(seconds)
  if not connection then
    return nil, err
  end
  return connection:channel()
end

---Waits until there is a connection, for tasks that last as long as this client.
---@return boolean open False once the client is closed.
function Amqp:connected()
  self:start()
  while not (self.connection or self.closed) do
    self.link.changed:wait()
  end
  return not self.closed
end

function Amqp:close()
  self.closed = true
  if self.connection then
    self.connection:close()
  end
  self.link.changed:notify_all()
end

return Amqp
