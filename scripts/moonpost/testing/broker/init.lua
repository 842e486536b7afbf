-- An in-memory RabbitMQ with one virtual host: its exchanges and queues, its faults, and ways to look in.

local Connection = require "moonpost.testing.broker.connection"
local Exchange = require "moonpost.testing.broker.exchange"
local Server = require "moonpost.testing.server"
local amqp = require("moonpost.native").amqp
local errors = require "moonpost.errors"
local list = require "moonpost.testing.list"
local policies = require "moonpost.testing.broker.policies"
local text = require "moonpost.text"

---Never changed once it is made, so queues and records share it.
---@class moonpost.testing.Message
---@field exchange string
---@field routing_key string
---@field properties string Encoded.
---@field body string

---@class moonpost.testing.Publish: moonpost.testing.Message
---@field at number The world's time.
---@field machine? moonpost.testing.Machine Absent for a foreign client.
---@field queues string[] Those that took it.
---@field outcome "confirmed"|"nacked"|"returned"

---Decides the fate of a publish. "nack" and "return" drop it; "nack-kept" queues it and still nacks, as a broker may;
---"duplicate" queues it twice; "purge" confirms it, and drops it as a purge of its queues would.
---@alias moonpost.testing.Fate fun(message: moonpost.testing.Message): "nack"|"nack-kept"|"return"|"duplicate"|"purge"|nil

---@class moonpost.testing.Broker: moonpost.testing.Server
---@field exchanges table<string, moonpost.testing.Exchange>
---@field queues table<string, moonpost.testing.Queue>
---@field published moonpost.testing.Publish[] Every publish to an exchange that existed, in order.
---@field fate? moonpost.testing.Fate
---@field alarm? string Why publishers are blocked.
---@field max_message_size integer
---@field version string What it tells its clients.
---@field default_queue_type? "classic"|"quorum" For a durable queue that is declared without a type.
---@field policies moonpost.testing.Policy[]
---@field private names integer
local Broker = setmetatable({}, Server)
Broker.__index = Broker

---@param world moonpost.testing.World
---@param host string
---@param port integer
---@return moonpost.testing.Broker
function Broker.new(world, host, port)
  local self = setmetatable({ exchanges = {}, queues = {}, published = {}, policies = {}, names = 0 }, Broker)
  self.max_message_size, self.version = 16 * 1024 * 1024, "3.10.8"
  for _, kind in ipairs { "direct", "fanout", "topic" } do
    self.exchanges["amq." .. kind] = Exchange.new("amq." .. kind, { type = kind, durable = true })
  end
  self:listen(world, "amqp", host, port)
  return self
end

---@param link moonpost.testing.Link
---@return moonpost.testing.Session
function Broker:accept(link)
  return Connection.new(self, link)
end

function Broker:forget()
  for _, name in ipairs(text.keys(self.queues)) do
    if not self.queues[name].durable then
      self:delete_queue(name)
    end
  end
  for name, exchange in pairs(self.exchanges) do
    self.exchanges[name] = exchange.durable and exchange or nil
  end
end

---@param prefix string
---@return string
function Broker:new_name(prefix)
  self.names = self.names + 1
  return prefix .. self.names
end

---@param exchange string
---@param routing_key string
---@return moonpost.testing.Queue[] queues Not to be changed.
function Broker:route(exchange, routing_key)
  if exchange == "" then
    return { self.queues[routing_key] }
  end
  return self.exchanges[exchange] and self.exchanges[exchange]:route(routing_key) or {}
end

---The CC and BCC headers name further routing keys, and BCC is not passed on.
---@private
---@param message moonpost.testing.Message
---@return moonpost.testing.Queue[]
---@return moonpost.testing.Message
function Broker:address_copies(message)
  local queues = list.copy(self:route(message.exchange, message.routing_key))
  local properties = amqp.decode_properties(message.properties, true) or {}
  local headers = properties.headers or {}
  for _, keys in ipairs { headers.CC or {}, headers.BCC or {} } do
    for _, key in ipairs(type(keys) == "table" and keys or {}) do
      for _, queue in ipairs(type(key) == "string" and self:route(message.exchange, key) or {}) do
        queues[list.find(queues, queue) or #queues + 1] = queue
      end
    end
  end
  if headers.BCC then
    headers.BCC = nil
    local bytes = assert(amqp.encode_properties(properties))
    message =
      { exchange = message.exchange, routing_key = message.routing_key, properties = bytes, body = message.body }
  end
  return queues, message
end

---Routes and records one publish.
---@param message moonpost.testing.Message
---@param machine? moonpost.testing.Machine
---@return moonpost.testing.Publish
function Broker:take(message, machine)
  local fate = self.fate and self.fate(message)
  local queues, queued = self:route(message.exchange, message.routing_key), message
  if fate == "nack" or fate == "return" then
    queues = {}
  elseif message.properties:find("CCA", 1, true) then -- The end of either name, and the type letter of an array.
    queues, queued = self:address_copies(message)
  end
  local record = {
    exchange = message.exchange,
    routing_key = message.routing_key,
    properties = message.properties,
    body = message.body,
    at = self.world.now,
    machine = machine,
    queues = {},
    outcome = (fate == "nack" or fate == "nack-kept") and "nacked" or queues[1] and "confirmed" or "returned",
  }
  self.published[#self.published + 1] = record
  for _, queue in ipairs(fate == "purge" and {} or queues) do
    if not queue:push(queued) then
      record.outcome = "nacked"
    else
      record.queues[#record.queues + 1] = queue.name
      if fate == "duplicate" then
        queue:push(queued)
      end
    end
  end
  return record
end

---Publishes as a foreign client would.
---@param exchange string
---@param routing_key string
---@param body string
---@param properties? moonpost.Properties
---@return moonpost.testing.Publish
function Broker:publish(exchange, routing_key, body, properties)
  if exchange ~= "" and not self.exchanges[exchange] then
    errors.raise(
      "invalid",
      "there is no exchange %s (%s)",
      text.quote(exchange),
      text.suggest(exchange, self.exchanges)
    )
  end
  local bytes, reason = amqp.encode_properties(properties or {})
  if not bytes then
    errors.raise("invalid", "the message's properties cannot be sent: %s", reason)
  end
  ---@cast bytes string
  return self:take { exchange = exchange, routing_key = routing_key, properties = bytes, body = body }
end

---@param name string
---@return moonpost.testing.Queue
function Broker:queue(name)
  if not self.queues[name] then
    errors.raise("invalid", "there is no queue %s (%s)", text.quote(name), text.suggest(name, self.queues))
  end
  return self.queues[name]
end

---@param name string
---@return integer ready
---@return integer unacked
function Broker:depth(name)
  local queue = self:queue(name)
  return queue:depth(), queue.unacked
end

---@param name string
---@return integer messages How many were in it.
function Broker:delete_queue(name)
  local queue = self.queues[name]
  if not queue then
    return 0
  end
  self.queues[name] = nil
  for _, exchange in pairs(self.exchanges) do
    exchange:unbind(queue)
  end
  return queue:delete()
end

---Sets a policy, for the queues that exist and for later ones: `broker:policy { ["delivery-limit"] = 5 }`.
---@param policy moonpost.testing.Policy
function Broker:policy(policy)
  policies.check(policy)
  self.policies = list.filter(self.policies, function(earlier)
    return earlier.name ~= policy.name or not earlier.operator ~= not policy.operator
  end)
  self.policies[#self.policies + 1] = policy
  for _, name in ipairs(text.keys(self.queues)) do
    self.queues[name]:configure()
  end
end

---Raises a resource alarm: a connection that publishes is no longer read.
---@param reason? string
function Broker:block(reason)
  self.alarm = reason or "low on memory"
  self.world:touch()
end

function Broker:unblock()
  self.alarm = nil
  for _, link in ipairs(list.copy(self.links)) do
    local connection = link.session --[[@as moonpost.testing.Connection?]]
    if connection then
      connection:unblock()
    end
  end
  self.world:touch()
end

return Broker
