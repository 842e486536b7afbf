-- The broker client behind `moonpost.amqp`. It has connections of its own, since RabbitMQ answers some mistakes by
-- closing the whole connection. When that happens, each call that was under way is repeated on a connection to
-- itself, so that only the one at fault fails.

local Amqp = require "moonpost.clients.amqp"
local Condition = require "moonpost.async.condition"
local Confirms = require "moonpost.clients.amqp.confirms"
local Connection = require "moonpost.clients.amqp.connection"
local endpoints = require "moonpost.clients.endpoints"
local errors = require "moonpost.errors"
local task = require "moonpost.async.task"

local MOST_CALLS, MOST_ALONE = 256, 4

---@class moonpost.Broker
---@field consuming moonpost.Amqp
---@field private loop moonpost.Loop
---@field private calling moonpost.Amqp
---@field private publishing moonpost.Amqp Apart from `calling`, since an alarm blocks a connection that publishes.
---@field private idle table<moonpost.AmqpConnection, moonpost.Confirms[]> Channels that the next publishes can use.
---@field private calls moonpost.BrokerTurns
---@field private alone moonpost.BrokerTurns
local Broker = {}
Broker.__index = Broker

---@alias moonpost.BrokerTurns { free: integer, freed: moonpost.Condition }

local Turns = {
  __close = function(self)
    self.free = self.free + 1
    self.freed:notify()
  end,
}

---@param turns moonpost.BrokerTurns
---@return moonpost.BrokerTurns turn For a `<close>` variable.
local function take_turn(turns)
  while turns.free == 0 do
    turns.freed:wait(1) -- The one that was told of a free turn may have been stopped before it took it.
  end
  turns.free = turns.free - 1
  return turns
end

---@param worker moonpost.Worker
---@return moonpost.Broker
function Broker.open(worker)
  local brokers, owner =
    endpoints.amqp(worker:setting "AMQP_URL"), ("moonpost %s %s"):format(worker.app.name, worker.id)
  local self = { loop = worker.loop, idle = setmetatable({}, { __mode = "k" }) }
  for field, name in pairs { calling = "amqp.call", publishing = "amqp.publish", consuming = "amqp.consume" } do
    self[field] = Amqp.new(worker.loop, worker.log, brokers, name, owner)
    self[field].for_users = field ~= "consuming"
  end
  self.calls = setmetatable({ free = MOST_CALLS, freed = Condition.new() }, Turns)
  self.alone = setmetatable({ free = MOST_ALONE, freed = Condition.new() }, Turns)
  return setmetatable(self, Broker)
end

---Runs `fn` on a new connection. A task of its own opens and closes that, since the caller may be stopped.
---@private
---@param shared moonpost.AmqpConnection
---@param fn fun(connection: moonpost.AmqpConnection): any, moonpost.Error?
---@return any result
---@return moonpost.Error?
function Broker:run_alone(shared, fn)
  local _ <close> = take_turn(self.alone)
  local opening, ending = {}, {}
  local _ <close> = setmetatable({}, {
    __close = function()
      opening.task = false
      task.wake(ending)
    end,
  })
  self.loop:spawn(function()
    local connection, err = Connection.open(self.loop, shared.endpoint, "moonpost amqp, one call")
    if task.wake(opening, connection, err) and connection then
      task.wait(ending)
    end
    if connection then
      connection:close()
    end
  end)
  local connection, err = task.wait(opening)
  if not connection then
    return nil, err
  end
  local result
  result, err = fn(connection)
  if err and connection.mistake then
    return nil, errors.new("refused", connection.mistake.reply_text, { reply_code = connection.mistake.reply_code })
  end
  return result, err
end

---@private
---@param amqp moonpost.Amqp
---@param deadline number
---@param fn fun(connection: moonpost.AmqpConnection): any, moonpost.Error?
---@return any result
---@return moonpost.Error?
function Broker:run(amqp, deadline, fn)
  local connection, err = amqp:await(deadline - self.loop.now())
  if not connection then
    return nil, err
  end
  local result
  result, err = fn(connection)
  if err and err.code == "unavailable" and connection.mistake then
    return self:run_alone(connection, fn)
  end
  return result, err
end

---@param publishing? boolean
---@return moonpost.Link
function Broker:link_for(publishing)
  return (publishing and self.publishing or self.calling).link
end

---Does something on a channel of its own, so that a refusal closes no other.
---@generic T
---@param deadline number
---@param fn fun(channel: moonpost.Channel): T?, moonpost.Error?
---@return T?
---@return moonpost.Error?
function Broker:on_channel(deadline, fn)
  return self:run(self.calling, deadline, function(connection)
    local channel <close>, err = connection:channel()
    if not channel then
      return nil, err
    end
    local result, failure = fn(channel)
    return result, failure
  end)
end

---Publishes on a channel that carries nothing else meanwhile, so that whatever befalls it is about this message.
---@private
---@param connection moonpost.AmqpConnection
---@param try moonpost.Publish|moonpost.Waiter
---@param deadline number
---@return true?
---@return moonpost.Error?
function Broker:publish_on(connection, try, deadline)
  self.idle[connection] = self.idle[connection] or {}
  local idle = self.idle[connection]
  local confirms = table.remove(idle)
  if not confirms or confirms.channel.closed then
    local channel, err = connection:channel()
    if not channel then
      return nil, err
    end
    confirms = Confirms.new(channel, function(tries, ...)
      task.wake(tries[1], ...)
    end)
  end
  local outcome, reason
  local _ <close> = setmetatable({}, {
    __close = function()
      if outcome == "confirmed" then
        idle[#idle + 1] = confirms
      else
        confirms.channel:close()
      end
    end,
  })
  -- The outcome may come at once, so the publish is made when this task already waits.
  self.loop:defer(function()
    if try.task and confirms.channel.closed then
      task.wake(try, "away")
    elseif try.task then
      confirms:publish { try }
    end
  end, try)
  outcome, reason = task.wait(try, math.max(0.001, deadline - self.loop.now()))
  if outcome == "confirmed" then
    return true
  elseif outcome == "refused" or outcome == "unknown" then
    return nil, errors.new("refused", "RabbitMQ refused the message: " .. tostring(reason))
  end
  local trouble = connection.closed or self.publishing.link.trouble
  return nil, errors.new("unavailable", trouble and trouble.message or "RabbitMQ did not confirm in time")
end

---Publishes and waits for the confirm, through outages.
---@param message { exchange: string, routing_key: string, properties: string, body: string }
---@param deadline number
---@return true?
---@return moonpost.Error?
function Broker:publish(message, deadline)
  local _ <close> = take_turn(self.calls)
  local link, tried = self.publishing.link, false
  while true do
    local confirmed, err = self:run(self.publishing, deadline, function(connection)
      if connection.blocked then
        return nil, link.trouble
      end
      local try = { exchange = message.exchange, routing_key = message.routing_key }
      try.properties, try.body, tried = message.properties, message.body, true
      return self:publish_on(connection, try, deadline)
    end)
    if not err or err.code ~= "unavailable" then
      return confirmed, err
    end
    link:back_off(2, deadline)
    if self.loop.now() >= deadline then
      return nil, errors.new("unavailable", err.message, { uncertain = tried })
    end
  end
end

function Broker:close()
  self.calling:close()
  self.publishing:close()
  self.consuming:close()
end

return Broker
