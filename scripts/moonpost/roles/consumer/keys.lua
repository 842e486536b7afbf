-- A consumer with `ordered` or `per_key`. Its messages do not wait in hand, but in the ledger, in one line for each key:
--
--   queue ─▶ park, and ack ─▶ the key's line ─▶ take ─▶ the consumer's pipeline, on any worker
--
-- For a delivery that was taken from a line, this stands in for the channel. Its ack lets the key go on, and a retry
-- leaves it at the head of its line.

local Batch = require "moonpost.async.batch"
local LineTaker = require "moonpost.ledger.line_taker"
local Lines = require "moonpost.ledger.lines"
local Parked = require "moonpost.message.parked"
local identify = require "moonpost.roles.consumer.identify"
local identity = require "moonpost.message.identity"
local native = require "moonpost.native"
local task = require "moonpost.async.task"

-- A failure that holds a key is looked at this often, in case it was resolved in a way that did not release the key.
local HOLD_SECONDS, OUTAGE_SECONDS = 300, 1
-- After the limit, reading goes on when the lines are down to this share of it.
local RESUME_SHARE = 0.9
-- A key's rate limit counts a message when it is taken. One that is admitted later than this is counted anew.
local PROMPT_SECONDS = 0.05

---@class moonpost.Keys
---@field closed nil As for a channel that is open.
---@field package consumer moonpost.ConsumerRole
---@field package lines moonpost.Lines
---@field package taker moonpost.LineTaker
---@field package arrivals moonpost.Batch
---@field package by_tag table<integer, moonpost.Delivery>
---@field package last_tag integer
local Keys = {}
Keys.__index = Keys

---Parks a list, in its order. The next list waits for this one.
---@package
---@param deliveries moonpost.Delivery[]
function Keys:park_list(deliveries)
  local consumer, parkings = self.consumer, {}
  for _, delivery in ipairs(deliveries) do
    while
      not delivery.channel.closed
      and not (identify.name(consumer, delivery) and identify.key(consumer, delivery, consumer.spec.key))
    do
      task.wait({}, OUTAGE_SECONDS, true)
    end
    if delivery.channel.closed then
      consumer.intake:finish() -- The broker has it back.
    else
      local parking = { name = delivery.digest, key = delivery.key or "", round = delivery.round or 0 }
      parking.record, parking.delivery, parkings[#parkings + 1] = Parked.write(delivery), delivery, parking
    end
  end
  self.lines:add(consumer.spec.name, parkings)
  for _, parking in ipairs(parkings) do
    consumer:parked(parking.delivery, parking.status)
  end
  self:review_limit()
end

---Does not wait.
---@param deliveries moonpost.Delivery[]
function Keys:park(deliveries)
  for _, delivery in ipairs(deliveries) do
    self.arrivals:add(delivery, #delivery.body)
  end
end

---@param limit { count: integer, bytes: integer }
---@param count integer
---@param bytes integer
---@param was_full? boolean
---@return boolean
function Keys.is_full(limit, count, bytes, was_full)
  local share = was_full and RESUME_SHARE or 1
  return count >= share * limit.count or bytes >= share * limit.bytes
end

---At the limit the rest stay in the broker, in order. Retries and replays do not come through it.
---@package
function Keys:review_limit()
  local consumer = self.consumer
  local count, bytes = self.lines:size(consumer.spec.name)
  local full = Keys.is_full(consumer.spec.max_parked, count, bytes, consumer.intake.full)
  if consumer.intake:set_full(full and consumer.spec.keyed) then
    local message = full and "the limit of parked messages is reached (max_parked), so the rest wait in the queue"
      or "there is room for parked messages again"
    consumer.needs.log:write(full and "warn" or "info", message, { consumer = consumer.spec.name, parked = count })
    consumer.needs.announce()
  end
end

---@package
---@param taken moonpost.Taken One that holds its key.
function Keys:review_hold(taken)
  local consumer = self.consumer
  local state = consumer.claims:state(taken.name)
  local holds = consumer.spec.ordered == true and state.known and not state.done
  self.taker:settle(taken, holds and "hold" or "finish", HOLD_SECONDS)
end

---@package
---@param list moonpost.Taken[]
function Keys:deliver(list)
  local consumer, deliveries = self.consumer, {}
  local nesting, now = consumer.generation.app.limits.nesting, consumer.needs.loop.now()
  for _, taken in ipairs(list) do
    if taken.record then
      local delivery, tag = Parked.read(taken.record, nesting), self.last_tag + 1
      delivery.id = delivery.id or native.hex(taken.name)
      delivery.digest = delivery.digest or identity.of(delivery.routing_key, delivery.id)
      delivery.channel, delivery.tag, delivery.taken, delivery.since = self, tag, taken, now
      delivery.consumer, delivery.key = consumer.spec.name, taken.key ~= "" and taken.key or nil
      taken.record, self.by_tag[tag], self.last_tag, deliveries[#deliveries + 1] = nil, delivery, tag, delivery
    else
      consumer.needs.loop:spawn(self.review_hold, self, taken)
    end
  end
  consumer:woken(deliveries)
end

---Keeps messages that a breaker or an outage has held up from all starting at once. May wait.
---@param delivery moonpost.Delivery One that was taken from its line, and is about to be claimed.
---@return number? seconds For which its key's rate limit does not let it start.
function Keys:pace(delivery)
  local consumer, taken = self.consumer, delivery.taken --[[@as moonpost.Taken]]
  local rate = delivery.key and consumer.spec.per_key and consumer.spec.per_key.rate
  local prompt = taken.counted_at and consumer.needs.loop.now() - delivery.since < PROMPT_SECONDS
  -- A suspect was counted for the claim that found it to be one. A second count could keep it from ever starting.
  local counted = prompt or (delivery.alone and not delivery.attempt)
  local seconds = rate and not counted and self.taker:restart(taken, rate) or nil
  taken.counted_at = nil
  return seconds
end

---Leaves a delivery at the head of its line. With `ordered`, its key waits with it.
---@param delivery moonpost.Delivery
---@param seconds number
function Keys:put_back(delivery, seconds)
  self.taker:settle(delivery.taken, self.consumer.spec.ordered and "sleep" or "yield", seconds)
end

---Ends the sleep of a workflow that waits at the head of its line. Does not wait.
---@param digest string
---@param key string
function Keys:wake(digest, key)
  self.taker:act("wake", { token = digest .. key, round = 0, partition = self.lines:partition(key) }, 0)
end

---Has a delivery that has failed for good keep its key, if the consumer wants that.
---@param delivery moonpost.Delivery
function Keys:hold(delivery)
  if self.consumer.spec.ordered == true and delivery.key then
    self.taker:settle(delivery.taken, "hold", HOLD_SECONDS)
    self.consumer.needs.events:emit("key_held", delivery)
  end
end

---Lets the key go on, unless the delivery was put back or holds it. Sends with a key that its commit has staged first
---take their places in their own lines, so that those of the key's next message come after them.
---@param tag integer
function Keys:ack(tag)
  local delivery, needs = self.by_tag[tag], self.consumer.needs
  self.by_tag[tag] = nil
  if not delivery.follow_up then
    return self.taker:settle(delivery.taken, "finish")
  end
  needs.loop:spawn(function()
    needs.await_follow_up(delivery.consumer, delivery.digest, delivery.staged and delivery.staged.sends)
    self.taker:settle(delivery.taken, "finish")
  end)
end

---@param consumer moonpost.ConsumerRole
---@return moonpost.Keys
function Keys.start(consumer)
  local needs = consumer.needs
  local self = setmetatable({ consumer = consumer, lines = needs.lines, by_tag = {}, last_tag = 0 }, Keys)
  self.arrivals = Batch.new(needs.loop, function(deliveries)
    self:park_list(deliveries)
  end, Lines.ADD_BYTES)
  self.taker = LineTaker.start(needs.lines, consumer.spec.name, {
    room = function(in_hand)
      return consumer.intake.taking and consumer.spec.slots - in_hand or 0
    end,
    rules = function()
      local spec = consumer.spec
      local per_key = spec.per_key or {}
      return { lease = spec.lease, concurrency = per_key.concurrency or 1, rate = per_key.rate }
    end,
    watching = function()
      return consumer.intake.taking
    end,
    on_taken = function(list)
      self:deliver(list)
    end,
    on_size = function()
      self:review_limit()
    end,
  })
  return self
end

---@return integer count The deliveries that it has taken from lines, and not yet acked.
function Keys:in_hand()
  local count = 0
  for _ in pairs(self.by_tag) do
    count = count + 1
  end
  return count
end

---After a reload or a resume.
function Keys:review()
  self.taker:wake()
end

---@return boolean
function Keys:idle()
  return self.taker:idle()
end

function Keys:close()
  self.taker:close()
end

return Keys
