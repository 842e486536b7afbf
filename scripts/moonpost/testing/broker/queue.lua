-- A queue of the in-memory broker: order, consumers, redelivery, expiry and dead-lettering.

local Fifo = require "moonpost.async.queue"
local amqp = require("moonpost.native").amqp
local list = require "moonpost.testing.list"
local policies = require "moonpost.testing.broker.policies"

-- How long an at-least-once dead letter that found no home waits for its next try.
local DEAD_LETTER_RETRY_SECONDS = 180

---A message's stay in one queue.
---@class moonpost.testing.Entry
---@field message moonpost.testing.Message
---@field serial integer
---@field priority integer Always 0 without `x-max-priority`.
---@field expires? number
---@field returns integer How often it was delivered and came back.

---@class moonpost.testing.Consumer
---@field tag string
---@field channel moonpost.testing.Channel
---@field queue moonpost.testing.Queue
---@field no_ack boolean
---@field exclusive boolean
---@field prefetch integer
---@field starved? boolean It is counted, and gets nothing.
---@field unacked integer

---@class moonpost.testing.Queue
---@field name string
---@field durable boolean
---@field auto_delete boolean
---@field owner? moonpost.testing.Connection Set for an exclusive queue.
---@field arguments table<string, any>
---@field settings table<string, any> What its arguments and the policies come to, by the policies' keys.
---@field quorum boolean
---@field doubtful? boolean It reports 0 messages and 0 consumers, as a quorum queue does whose leader is slow.
---@field consumers moonpost.testing.Consumer[]
---@field unacked integer
---@field private broker moonpost.testing.Broker
---@field private entries moonpost.Queue Of moonpost.testing.Entry.
---@field private bytes integer Of the bodies in `entries`.
---@field private serial integer
---@field private turn integer
---@field private timer? moonpost.Timer
---@field private unused? moonpost.Timer Deletes it under `expires`.
---@field private deleted? boolean
local Queue = {}
Queue.__index = Queue

---@param broker moonpost.testing.Broker
---@param name string
---@param fields table Those of "queue.declare".
---@return moonpost.testing.Queue
function Queue.new(broker, name, fields)
  local arguments = fields.arguments or {}
  local kind = arguments["x-queue-type"]
  if not kind and fields.durable and not (fields.exclusive or fields.auto_delete) then
    kind = broker.default_queue_type
  end
  return setmetatable({
    name = name,
    durable = fields.durable or false,
    auto_delete = fields.auto_delete or false,
    arguments = arguments,
    settings = {},
    quorum = kind == "quorum",
    consumers = {},
    unacked = 0,
    broker = broker,
    entries = Fifo.new(),
    bytes = 0,
    serial = 0,
    turn = 0,
  }, Queue)
end

---Takes up the broker's policies: when it is made, and when they change.
function Queue:configure()
  self.settings = policies.settings(self.broker.policies, self)
  self:renew()
end

---Starts anew the time for which `expires` lets it go unused.
function Queue:renew()
  if self.unused then
    self.unused:cancel()
  end
  local expires = not self.deleted and self.settings.expires
  self.unused = expires and self.broker.world:after(expires / 1000, Queue.expire, self) or nil
  if expires then
    -- The polls that renew it must not be skipped.
    self.broker.world:touch()
  end
end

---@package
function Queue:expire()
  self.unused = nil
  -- A quorum queue counts a cancelled consumer until its deliveries are settled.
  if not self.consumers[1] and not (self.quorum and self.unacked > 0) then
    self.broker:delete_queue(self.name)
  end
end

---@return integer ready
function Queue:depth()
  return self.entries.size
end

---@return moonpost.testing.Message[] ready From the front.
function Queue:messages()
  local messages = {}
  for place = 1, self.entries.size do
    messages[place] = self.entries:peek(place).message
  end
  return messages
end

---@param message moonpost.testing.Message
---@param edit fun(headers: table, properties: moonpost.Properties)
---@return moonpost.testing.Message
local function with_headers(message, edit)
  local properties = amqp.decode_properties(message.properties, true)
  local bytes
  if properties then
    properties.headers = properties.headers or {}
    edit(properties.headers, properties)
    bytes = amqp.encode_properties(properties)
  end
  return {
    exchange = message.exchange,
    routing_key = message.routing_key,
    properties = bytes or message.properties,
    body = message.body,
  }
end

---@param entry moonpost.testing.Entry
---@return moonpost.testing.Message message As a consumer gets it.
function Queue:present(entry)
  if entry.returns == 0 or not self.quorum then
    return entry.message
  end
  return with_headers(entry.message, function(headers)
    headers["x-delivery-count"] = entry.returns
  end)
end

---@private
---@param message moonpost.testing.Message
function Queue:forward(message)
  local homed = false
  for _, queue in ipairs(self.broker:route(message.exchange, message.routing_key)) do
    homed = queue:push(message) or homed
  end
  local settings = self.settings
  local kept = settings["dead-letter-strategy"] == "at-least-once" and settings.overflow == "reject-publish"
  if kept and not homed and not self.deleted then
    self.broker.world:after(DEAD_LETTER_RETRY_SECONDS, function()
      self:forward(message)
    end)
  end
end

---Hands a message to the dead-letter exchange, or drops it if there is none.
---@param entry moonpost.testing.Entry
---@param reason "expired"|"rejected"|"maxlen"|"delivery_limit"
function Queue:dead_letter(entry, reason)
  local exchange, world, original = self.settings["dead-letter-exchange"], self.broker.world, entry.message
  if not exchange or self.deleted then
    return
  end
  local message = with_headers(original, function(headers, properties)
    local deaths = {
      {
        count = 1,
        reason = reason,
        queue = self.name,
        time = amqp.typed("T", math.floor(world.epoch + world.now)),
        exchange = original.exchange,
        ["routing-keys"] = { original.routing_key },
        ["original-expiration"] = properties.expiration,
      },
    }
    if type(headers["x-death"]) ~= "table" then
      headers["x-death"], headers["x-first-death-reason"] = {}, reason
      headers["x-first-death-queue"], headers["x-first-death-exchange"] = self.name, original.exchange
    end
    for _, death in ipairs(headers["x-death"]) do
      if type(death) == "table" and death.queue == self.name and death.reason == reason then
        deaths[1], death.count = death, (math.tointeger(death.count) or 1) + 1
      else
        deaths[#deaths + 1] = death
      end
    end
    headers["x-death"], properties.expiration = deaths, nil
  end)
  message.exchange = exchange
  message.routing_key = self.settings["dead-letter-routing-key"] or original.routing_key
  -- Later in this instant, since the target may be this very queue.
  world:after(0, function()
    self:forward(message)
  end)
end

---@return moonpost.testing.Entry?
function Queue:shift()
  local entry = self.entries:pop()
  if entry then
    self.bytes = self.bytes - #entry.message.body
    self.broker.world:touch()
  end
  return entry
end

---@private
---@return moonpost.testing.Consumer? consumer The next in turn that has room.
function Queue:next_consumer()
  local consumers = self.consumers
  -- The single active consumer is the one that has waited longest.
  local count = self.arguments["x-single-active-consumer"] and math.min(1, #consumers) or #consumers
  for _ = 1, count do
    self.turn = self.turn % count + 1
    local consumer = consumers[self.turn]
    local has_room = consumer.no_ack or consumer.prefetch == 0 or consumer.unacked < consumer.prefetch
    if has_room and not consumer.starved then
      return consumer
    end
  end
  return nil
end

---Delivers what consumers have room for. As in RabbitMQ, a message expires only at the front.
function Queue:dispatch()
  local world, front = self.broker.world, self.entries:peek()
  while front do
    local expires = front.expires or math.huge
    local consumer = expires >= world.now and self:next_consumer()
    if consumer then
      consumer.channel:deliver(self, self:shift() --[[@as moonpost.testing.Entry]], consumer)
    elseif expires <= world.now then
      self:dead_letter(self:shift() --[[@as moonpost.testing.Entry]], "expired")
    else
      break
    end
    front = self.entries:peek()
  end
  local due = front and front.expires
  if self.timer and self.timer.at ~= due then
    self.timer:cancel()
    self.timer = nil
  end
  if due and not self.timer then
    self.timer = world.timers:add(due, Queue.dispatch, self)
  end
end

---@param entry moonpost.testing.Entry
---@param other moonpost.testing.Entry
---@return boolean
local function precedes(entry, other)
  return entry.priority > other.priority or (entry.priority == other.priority and entry.serial < other.serial)
end

---@private
---@param entry moonpost.testing.Entry
function Queue:insert(entry)
  local entries, ahead = self.entries, {}
  self.bytes = self.bytes + #entry.message.body
  self.broker.world:touch()
  if entries.size == 0 or precedes(entries:peek(entries.size), entry) then
    return entries:push(entry)
  end
  while precedes(entries:peek(), entry) do
    ahead[#ahead + 1] = entries:pop()
  end
  entries:push_front(entry)
  for index = #ahead, 1, -1 do
    entries:push_front(ahead[index])
  end
end

---@private
---@param count integer Messages beyond those that are ready.
---@param bytes integer
---@return boolean
function Queue:over_limit(count, bytes)
  return self:depth() + count > (self.settings["max-length"] or math.huge)
    or self.bytes + bytes > (self.settings["max-length-bytes"] or math.huge)
end

---@param message moonpost.testing.Message
---@return boolean accepted
function Queue:push(message)
  local settings, now, highest = self.settings, self.broker.world.now, self.arguments["x-max-priority"]
  local ttl, priority = settings["message-ttl"], 0
  -- The lowest bit of the first flag byte announces an expiration.
  if highest or (message.properties:byte(1) or 0) & 1 == 1 then
    local properties = amqp.decode_properties(message.properties) or {}
    local own = tonumber(properties.expiration or "")
    ttl, priority = own and math.min(own, ttl or own) or ttl, math.min(properties.priority or 0, highest or 0)
  end
  self.serial = self.serial + 1
  local entry = { message = message, serial = self.serial, priority = priority, returns = 0 }
  entry.expires = ttl and now + ttl / 1000
  local dead_letters = settings.overflow == "reject-publish-dlx" and not self.quorum
  local refuses = dead_letters or settings.overflow == "reject-publish"
  -- A quorum queue refuses only once it is already past its limit.
  if refuses and self:over_limit(self.quorum and 0 or 1, self.quorum and 0 or #message.body) then
    if dead_letters then
      self:dead_letter(entry, "maxlen")
    end
    return false
  end
  self:insert(entry)
  self:dispatch()
  while not refuses and self:over_limit(0, 0) do
    self:dead_letter(self:shift() --[[@as moonpost.testing.Entry]], "maxlen")
  end
  return true
end

---Puts a delivered message back: in its old place, or in a quorum queue behind those that have come back before it.
---The caller dispatches.
---@param entry moonpost.testing.Entry
function Queue:requeue(entry)
  entry.returns = entry.returns + 1
  if entry.returns > (self.settings["delivery-limit"] or math.huge) then
    return self:dead_letter(entry, "delivery_limit")
  elseif self.quorum then
    self.serial = self.serial + 1
    entry.serial = math.mininteger + self.serial
  end
  self:insert(entry)
end

---@param consumer moonpost.testing.Consumer
function Queue:cancel(consumer)
  list.remove(self.consumers, consumer)
  self:renew()
  if self.auto_delete and not self.consumers[1] and not self.deleted then
    self.broker:delete_queue(self.name)
  elseif self.arguments["x-single-active-consumer"] then
    -- Later in this instant, so that what a closing channel puts back comes first.
    self.broker.world:after(0, Queue.dispatch, self)
  end
end

---Drops the messages that are ready.
---@return integer count
function Queue:purge()
  local count = self:depth()
  self.entries, self.bytes = Fifo.new(), 0
  self:dispatch()
  self.broker.world:touch()
  return count
end

---For `Broker:delete_queue`.
---@return integer count
function Queue:delete()
  local consumers = self.consumers
  self.deleted, self.consumers = true, {}
  self:renew()
  for _, consumer in ipairs(consumers) do
    consumer.channel:revoke(consumer)
  end
  return self:purge()
end

return Queue
