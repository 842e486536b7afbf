-- The consumer that reads the events of another's `awaits`. It keeps each event in the ledger, answers the waits for it,
-- and then acks. Only an event that cannot be kept, or its replay, goes on through the pipeline.
--
-- It also times those waits out, and only once it has read past their deadline. To know that, it puts a marker at the end
-- of its own queue. It is the queue's only reader, so when the marker comes, every event before it has been kept.

local Awaited = require "moonpost.ledger.awaited"
local Batch = require "moonpost.async.batch"
local Headers = require "moonpost.message.headers"
local Poller = require "moonpost.async.poller"
local Pool = require "moonpost.async.pool"
local awaits = require "moonpost.app.awaits"
local identify = require "moonpost.roles.consumer.identify"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local MAX_BYTES, MARKER = 1024 * 1024, "moonpost-marker-"
-- A policy may drop a marker, so one that has not come is followed by another.
local MARKER_SECONDS, PAUSE_SECONDS, OUTAGE_SECONDS, SWEEP_SECONDS = 10, 0.05, 1, 300

---@class moonpost.EventReader
---@field package consumer moonpost.ConsumerRole
---@field package owner string The consumer whose messages wait.
---@field package workflows moonpost.Workflows
---@field package arrivals moonpost.Batch
---@field package keeping moonpost.Pool
---@field package deadlines moonpost.Poller
---@field package marking? { channel: moonpost.Channel, id: string } Markers count only on the channel that they are for.
---@field package next_marker_at number
---@field package next_sweep_at number
---@field package on_deadline function
local EventReader = {}
EventReader.__index = EventReader

-- Events -------------------------------------------------------------------------------------------------------------

---Asks the `key` function of each of the `awaits` that the event is bound to. May wait.
---@package
---@param delivery moonpost.Delivery
---@return { await: moonpost.AwaitSpec, key: string }[] uses
function EventReader:uses_of(delivery)
  local consumer, uses, sent_key = self.consumer, {}, delivery.key
  local bound = awaits.bound(consumer.generation.app, consumer.spec, delivery)
  if #delivery.body > MAX_BYTES then
    delivery.defect = delivery.defect or ("the event has %d bytes, and the limit is 1 MiB"):format(#delivery.body)
  elseif not bound[1] then
    local routing_key = text.quote(delivery.routing_key)
    delivery.defect = delivery.defect or ("none of the `awaits` of %s is bound to %s"):format(self.owner, routing_key)
  end
  for _, await in ipairs(bound) do
    delivery.key = sent_key
    while not (delivery.channel.closed or identify.key(consumer, delivery, await.key)) do
      task.wait({}, OUTAGE_SECONDS, true)
    end
    uses[#uses + 1] = delivery.key and { await = await, key = delivery.key } or nil
    if not (delivery.key or await.key) then
      delivery.defect = delivery.defect or ("it was sent without a key, and awaits.%s has no `key`"):format(await.name)
    end
  end
  return uses
end

---May wait.
---@package
---@param delivery moonpost.Delivery
---@param uses { await: moonpost.AwaitSpec, key: string }[]
function EventReader:keep(delivery, uses)
  for _, use in ipairs(delivery.defect and {} or uses) do
    local event = { name = use.await.name, id = delivery.id, routing_key = delivery.routing_key }
    event.properties, event.body = delivery.properties, delivery.body
    if not self.workflows:offer(self.owner, use.key, event, delivery.digest, use.await.keep) then
      local message = "key %s has %d events that are kept, which is the limit (shorten awaits.%s.keep)"
      delivery.defect = message:format(text.quote(use.key), Awaited.MAX_EVENTS, use.await.name)
    end
  end
  self.consumer:kept(delivery)
end

---Events reach the ledger in their order, and are then offered side by side. A marker waits for all before it.
---@package
---@param deliveries moonpost.Delivery[]
function EventReader:keep_list(deliveries)
  local consumer, pool = self.consumer, self.keeping
  for _, delivery in ipairs(deliveries) do
    local uses = not (delivery.exchange == "" and text.starts(delivery.id, MARKER)) and self:uses_of(delivery)
    if delivery.channel.closed then
      consumer.intake:finish() -- The broker has it back.
    elseif uses then
      pool:add(function()
        self:keep(delivery, uses)
      end)
    else
      pool:finish()
      self:take_marker(delivery)
    end
  end
end

---Does not wait.
---@param deliveries moonpost.Delivery[]
function EventReader:park(deliveries)
  for _, delivery in ipairs(deliveries) do
    self.arrivals:add(delivery, #delivery.body)
  end
end

-- Timeouts -----------------------------------------------------------------------------------------------------------

---Sends a marker if a deadline has passed. It holds the time in each partition that has one.
---@package
---@return number? next_due
function EventReader:look()
  local consumer, times, soonest = self.consumer, {}, nil
  local needs, channel = consumer.needs, consumer.intake.subscription:reading()
  for partition = 0, channel and needs.ledger.partitions - 1 or -1 do
    local now, seconds = self.workflows:first_deadline(self.owner, partition)
    times[#times + 1] = seconds == 0 and ("%d %d\n"):format(partition, now) or nil
    soonest = seconds and seconds > 0 and math.min(seconds, soonest or seconds) or soonest
  end
  if channel and times[1] and needs.loop.now() >= self.next_marker_at and needs.publisher:usable() then
    if not (self.marking and self.marking.channel == channel) then
      self.marking = { channel = channel, id = MARKER .. needs.origin.ids:uuid() }
    end
    local properties = assert(Headers.encode(self.marking.id, "text/plain"))
    local marker = { exchange = "", routing_key = consumer.spec.queue, properties = properties }
    marker.body, self.next_marker_at = table.concat(times), needs.loop.now() + MARKER_SECONDS
    needs.publisher:send(marker, self.next_marker_at)
  end
  if channel and needs.loop.now() >= self.next_sweep_at then
    self.next_sweep_at = needs.loop.now() + SWEEP_SECONDS
    self.workflows:sweep(self.owner)
  end
  return soonest
end

---May wait.
---@package
---@param delivery moonpost.Delivery
function EventReader:take_marker(delivery)
  local marking = self.marking
  if marking and marking.id == delivery.id and marking.channel == delivery.channel then
    for partition, time in delivery.body:gmatch "(%d+) (%d+)\n" do
      self.workflows:time_out(self.owner, math.tointeger(partition) or 0, math.tointeger(time) or 0)
    end
    self.next_marker_at = 0
    self.deadlines:expect(PAUSE_SECONDS)
  end
  self.consumer:conclude(delivery)
end

-- The part -----------------------------------------------------------------------------------------------------------

---@param consumer moonpost.ConsumerRole
---@return moonpost.EventReader
function EventReader.start(consumer)
  local needs, owner = consumer.needs, assert(consumer.spec.events_of)
  local self = setmetatable({ consumer = consumer, owner = owner, workflows = needs.workflows }, EventReader)
  self.next_marker_at, self.next_sweep_at = 0, needs.loop.now() + SWEEP_SECONDS
  self.keeping = Pool.new(needs.loop, consumer.spec.prefetch)
  self.arrivals = Batch.new(needs.loop, function(deliveries)
    self:keep_list(deliveries)
  end)
  self.deadlines = Poller.start(needs.loop, function()
    return self:look()
  end)
  function self.on_deadline(seconds)
    self.deadlines:expect(seconds)
  end
  self.workflows.on_deadline[owner] = self.on_deadline
  return self
end

function EventReader:close()
  local on_deadline = self.workflows.on_deadline
  on_deadline[self.owner] = on_deadline[self.owner] ~= self.on_deadline and on_deadline[self.owner] or nil
  self.deadlines:stop()
end

return EventReader
