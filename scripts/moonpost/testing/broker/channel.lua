-- A channel of the in-memory broker: publishing with confirms, consuming, and settling deliveries.

local amqp = require("moonpost.native").amqp
local declarations = require "moonpost.testing.broker.declarations"
local list = require "moonpost.testing.list"
local refusal = require "moonpost.testing.broker.refusal"

local named, refuse = refusal.name, refusal.raise

local EXPIRATION_FLAG, USER_ID_FLAG = 1 << 8, 1 << 4

---@class moonpost.testing.Unacked
---@field queue moonpost.testing.Queue
---@field entry moonpost.testing.Entry
---@field consumer? moonpost.testing.Consumer

---@class moonpost.testing.Channel
---@field broker moonpost.testing.Broker
---@field connection moonpost.testing.Connection
---@field number integer
---@field closing? boolean The broker has closed it, and ignores it until the client agrees.
---@field package consumers moonpost.testing.Consumer[]
---@field package prefetch integer
---@field package confirmed? integer The last publish's number, in confirm mode.
---@field private unacked table<integer, moonpost.testing.Unacked>
---@field private oldest integer No lower tag is unacked.
---@field private tag integer
local Channel = {}
Channel.__index = Channel

---@param connection moonpost.testing.Connection
---@param number integer
---@return moonpost.testing.Channel
function Channel.new(connection, number)
  return setmetatable({
    broker = connection.broker,
    connection = connection,
    number = number,
    consumers = {},
    prefetch = 0,
    unacked = {},
    oldest = 1,
    tag = 0,
  }, Channel)
end

---@param name string
---@return moonpost.testing.Exchange
function Channel:exchange(name)
  if name == "" then
    refuse(403, "operation not permitted on the default exchange")
  elseif not self.broker.exchanges[name] then
    refuse(404, "no %s", named("exchange", name))
  end
  return self.broker.exchanges[name]
end

---@param name? string
---@return moonpost.testing.Queue
function Channel:queue(name)
  local queue = self.broker.queues[name]
  if not queue then
    refuse(404, "no %s", named("queue", name or ""))
  elseif queue.owner and queue.owner ~= self.connection then
    refuse(405, "cannot obtain exclusive access to locked %s", named("queue", queue.name))
  end
  return queue
end

---@param queue moonpost.testing.Queue
---@param entry moonpost.testing.Entry
---@param consumer? moonpost.testing.Consumer Absent for "basic.get".
---@param no_ack? boolean
function Channel:deliver(queue, entry, consumer, no_ack)
  local tag, message = self.tag + 1, queue:present(entry)
  self.tag = tag
  if not (no_ack or consumer and consumer.no_ack) then
    self.unacked[tag], queue.unacked = { queue = queue, entry = entry, consumer = consumer }, queue.unacked + 1
    if consumer then
      consumer.unacked = consumer.unacked + 1
    end
  end
  self.connection.link:emit {
    consumer and "deliver" or "get",
    self.number,
    tag,
    entry.returns > 0,
    message.exchange,
    message.routing_key,
    message.properties,
    message.body,
    consumer and consumer.tag,
  }
end

---Tells a consumer that its queue is gone.
---@param consumer moonpost.testing.Consumer
function Channel:revoke(consumer)
  list.remove(self.consumers, consumer)
  if self.connection.capabilities.consumer_cancel_notify then
    self.connection:say(self.number, "basic.cancel", { consumer_tag = consumer.tag, nowait = true })
  end
end

---@package
---@param tag integer With `multiple`, 0 means all.
---@param multiple? boolean
---@param fate "ack"|"requeue"|"reject"
function Channel:settle(tag, multiple, fate)
  local unacked, queues = self.unacked, {}
  if multiple and tag == 0 then
    tag = self.tag
  elseif not unacked[tag] then
    refuse(406, "unknown delivery tag %d", tag)
  end
  for each = multiple and self.oldest or tag, tag do
    local held = unacked[each]
    if held then
      local queue = held.queue
      unacked[each], queue.unacked = nil, queue.unacked - 1
      queues[list.find(queues, queue) or #queues + 1] = queue
      if held.consumer then
        held.consumer.unacked = held.consumer.unacked - 1
      end
      if fate == "requeue" then
        queue:requeue(held.entry)
      elseif fate == "reject" then
        queue:dead_letter(held.entry, "rejected")
      end
    end
  end
  self.oldest = multiple and math.max(self.oldest, tag + 1) or self.oldest
  for _, queue in ipairs(queues) do
    self.broker.world:touch()
    if queue.quorum and queue.unacked == 0 then
      queue:renew()
    end
    queue:dispatch()
  end
end

---Ends its consumers, so that what it puts back goes to others.
function Channel:stop_consuming()
  local consumers = self.consumers
  self.consumers = {}
  for _, consumer in ipairs(consumers) do
    consumer.queue:cancel(consumer)
  end
end

function Channel:close()
  self:stop_consuming()
  self:settle(0, true, "requeue")
end

---@param self moonpost.testing.Channel
---@param message moonpost.testing.Message
local function check_publish(self, message)
  local limit, user = self.broker.max_message_size, self.connection.user
  if #message.body > limit then
    refuse(406, "message size %d is larger than configured max size %d", #message.body, limit)
  elseif message.exchange ~= "" and self:exchange(message.exchange).internal then
    refuse(403, "cannot publish to internal %s", named("exchange", message.exchange))
  end
  if string.unpack(">I2", message.properties) & (EXPIRATION_FLAG | USER_ID_FLAG) ~= 0 then
    local properties = amqp.decode_properties(message.properties) or {}
    if (properties.user_id or user) ~= user then
      refuse(406, "user_id property set to '%s' but authenticated user was '%s'", properties.user_id, user)
    elseif not (properties.expiration or "0"):find "^%d+$" then
      refuse(406, "invalid expiration '%s': no_integer", properties.expiration)
    end
  end
end

---The methods that have no "-ok", or that say it themselves.
---@type table<string, fun(self: moonpost.testing.Channel, fields: table)>
local commands = {}

---The others, which return its fields.
---@type table<string, fun(self: moonpost.testing.Channel, fields: table): table?>
local requests = setmetatable({}, { __index = declarations })

commands["basic.publish"] = function(self, message)
  check_publish(self, message)
  local link = self.connection.link
  local outcome = self.broker:take(message, link.machine).outcome
  if outcome == "returned" then
    local properties, body = message.properties, message.body
    link:emit { "return", self.number, "NO_ROUTE", message.exchange, message.routing_key, properties, body }
  end
  if self.confirmed then
    self.confirmed = self.confirmed + 1
    link:emit { "confirm", self.number, self.confirmed, false, outcome ~= "nacked" }
  end
end

commands["basic.ack"] = function(self, fields)
  self:settle(fields.delivery_tag or 0, fields.multiple, "ack")
end

commands["basic.nack"] = function(self, fields)
  self:settle(fields.delivery_tag or 0, fields.multiple, fields.requeue and "requeue" or "reject")
end

commands["basic.reject"] = commands["basic.nack"]

commands["basic.get"] = function(self, fields)
  local queue = self:queue(fields.queue)
  local entry = queue:shift()
  queue:renew()
  if entry then
    self:deliver(queue, entry, nil, fields.no_ack)
    queue:dispatch()
  else
    self.connection:say(self.number, "basic.get-empty", { cluster_id = "" })
  end
end

---@param self moonpost.testing.Channel
---@param tag string
---@return moonpost.testing.Consumer?
local function consumer_tagged(self, tag)
  return list.filter(self.consumers, function(consumer)
    return consumer.tag == tag
  end)[1]
end

commands["basic.consume"] = function(self, fields)
  local queue, tag = self:queue(fields.queue), fields.consumer_tag or ""
  if consumer_tagged(self, tag) then
    refuse(530, "attempt to reuse consumer tag '%s'", tag)
  elseif (fields.arguments or {})["x-stream-offset"] then
    local kind = queue.quorum and "quorum" or "classic"
    refuse(406, "invalid arg 'x-stream-offset' for %s of queue type rabbit_%s_queue", named("queue", queue.name), kind)
  elseif queue.consumers[1] and not queue.quorum and (fields.exclusive or queue.consumers[1].exclusive) then
    refuse(403, "%s in exclusive use", named("queue", queue.name))
  end
  local consumer = {
    tag = tag == "" and self.broker:new_name "amq.ctag-" or tag,
    channel = self,
    queue = queue,
    no_ack = fields.no_ack or false,
    exclusive = fields.exclusive or false,
    prefetch = self.prefetch,
    -- RabbitMQ 3 lets a consumer begin without credit.
    starved = self.broker.version:find "^3%." and ((fields.arguments or {})["x-credit"] or {}).credit == 0,
    unacked = 0,
  }
  table.insert(self.consumers, consumer)
  table.insert(queue.consumers, consumer)
  if not fields.nowait then
    self.connection:say(self.number, "basic.consume-ok", { consumer_tag = consumer.tag })
  end
  queue:dispatch()
end

requests["basic.cancel"] = function(self, fields)
  local consumer = consumer_tagged(self, fields.consumer_tag)
  if consumer then
    list.remove(self.consumers, consumer)
    consumer.queue:cancel(consumer)
  end
  return { consumer_tag = fields.consumer_tag }
end

requests["basic.qos"] = function(self, fields)
  if fields.global then
    refusal.lack(self.broker, "a global basic.qos")
  end
  self.prefetch = fields.prefetch_count or 0
end

requests["confirm.select"] = function(self)
  self.confirmed = self.confirmed or 0
end

---@param method string
---@param fields table
function Channel:receive(method, fields)
  if commands[method] then
    return commands[method](self, fields)
  elseif not requests[method] then
    refusal.lack(self.broker, "the method " .. method)
  end
  local answer = requests[method](self, fields)
  if not fields.nowait then
    self.connection:say(self.number, method .. "-ok", answer)
  end
end

return Channel
