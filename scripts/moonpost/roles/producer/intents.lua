-- Sends that take a step in the ledger on their way to the broker: those with a key, debounced ones, and the cancels,
-- keyed replays and items' outcomes that travel like them.
--
-- That step may be in another partition than the commit that staged the send. So the commit stores it in the outbox
-- with its intent, and it is forwarded from there, by its worker or a scanner. Forwarding can be repeated.
--
-- A send with a key waits in that key's line, and is published only when the one before it is confirmed: a nack or a
-- dead sender would else let the next one pass it.

local Batch = require "moonpost.async.batch"
local Envelope = require "moonpost.message.envelope"
local Headers = require "moonpost.message.headers"
local LineTaker = require "moonpost.ledger.line_taker"
local Lines = require "moonpost.ledger.lines"
local Outbox = require "moonpost.ledger.outbox"
local Parked = require "moonpost.message.parked"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local task = require "moonpost.async.task"

local MOST_IN_HAND = 500
local RULES = { lease = Outbox.GRACE_SECONDS, concurrency = 1 }

---@class moonpost.IntentsNeeds
---@field loop moonpost.Loop
---@field events moonpost.Events
---@field lines moonpost.Lines
---@field workflows moonpost.Workflows
---@field outbox moonpost.Outbox
---@field publisher moonpost.Publisher
---@field publish fun(envelopes: moonpost.Envelope[], home: moonpost.Home)
---@field fail fun(envelope: moonpost.Envelope, stage: string, reason: string)

---It is also the home of keyed sends while they are published.
---@class moonpost.Intents: moonpost.IntentsNeeds, moonpost.Home
---@field package keyed moonpost.Batch
---@field package taker? moonpost.LineTaker
---@field package scanning? boolean It also publishes what other processes have left in the lines.
local Intents = {}
Intents.__index = Intents

---@param needs moonpost.IntentsNeeds Becomes the part.
---@return moonpost.Intents
function Intents.new(needs)
  local self = setmetatable(needs, Intents) --[[@as moonpost.Intents]]
  self.keyed = Batch.new(self.loop, function(parkings)
    self:line_up(parkings)
  end, Lines.ADD_BYTES)
  return self
end

---Makes one call for each run of sends that are alike: new ones, which may be refused, or ones that were accepted.
---@package
---@param parkings table[]
function Intents:line_up(parkings)
  local first = 1
  self:start_taking()
  for index, parking in ipairs(parkings) do
    local following, deadline = parkings[index + 1], parkings[first].deadline
    if not following or not following.deadline ~= not parking.deadline then
      local run = table.move(parkings, first, index, 1, {})
      local err = self.lines:add(Lines.SENDS, run, deadline and self.outbox.limit, deadline)
      for _, one in ipairs(run) do
        task.wake(one, one.status, not one.status and err or nil)
      end
      first = index + 1
    end
  end
end

---@param limit integer
---@return nil
---@return moonpost.Error
local function full(limit)
  local message = "the outbox is full: it holds %d records (limits.outbox); is a scanner running, and RabbitMQ up?"
  return nil, errors.new("limit", message:format(limit))
end

---@param envelope moonpost.Envelope
---@param intent? moonpost.Intent
---@return string record With this intent in place of its own.
local function record_with(envelope, intent)
  local own = envelope.intent
  envelope.intent = intent
  local record = Envelope.write(envelope)
  envelope.intent = own
  return record
end

---Takes the step, and waits until the ledger has it.
---@param envelope moonpost.Envelope With an intent. It has a token if it is in the outbox.
---@param deadline? number For a new send, which may be refused.
---@return true?
---@return moonpost.Error?
function Intents:forward(envelope, deadline)
  local intent, outbox = assert(envelope.intent), self.outbox
  local token = envelope.token or self.lines.ledger.ids:token()
  if intent.item then
    self.workflows:report(intent.item, envelope.body)
  elseif intent.cancel then
    outbox:cancel(intent.cancel.route, intent.cancel.id, nil, { at = envelope.at or 0, token = token })
  elseif intent.debounce then
    local record = record_with(envelope, intent.key and { key = intent.key } or nil)
    local accepted, err = outbox:debounce(envelope, record, token, deadline)
    if accepted ~= true then
      return nil, err or select(2, full(outbox.limit))
    end
    self.events:emit("due", math.min(intent.debounce.wait, intent.debounce.max))
  elseif intent.consumer then
    local copy = { exchange = "", routing_key = "", properties = envelope.properties, body = envelope.body }
    Headers.read(copy, 255)
    copy.id = copy.id or ""
    self.lines:add(
      intent.consumer,
      { { name = intent.name, key = intent.key, round = copy.round, record = Parked.write(copy) } }
    )
  else
    envelope.at = self.loop.host.time() -- The age of a line does not count a delay that came before it.
    local record = record_with(envelope, nil)
    envelope.parked_as = Lines.send_prefix(envelope.id or "") .. native.digest(token):sub(1, 8)
    local parking = { name = envelope.parked_as, key = intent.key, round = 0, record = record, deadline = deadline }
    local status, err = self.keyed:call(parking, #record)
    if status == "full" then
      return full(outbox.limit)
    elseif not status then
      return nil, err
    end
  end
  return true
end

---@package
---@param list moonpost.Taken[]
function Intents:publish_taken(list)
  local envelopes = {}
  for _, taken in ipairs(list) do
    local record = taken.record or ""
    local envelope, defect = Envelope.read(record)
    envelope = envelope
      or { id = native.hex(taken.name), exchange = "", routing_key = "", properties = "", body = record }
    envelope.taken, taken.record = taken, nil
    if defect then
      self.loop:spawn(function()
        self.fail(envelope, "publish", defect)
        self:drop(envelope)
      end)
    else
      envelopes[#envelopes + 1] = envelope
    end
  end
  self.publish(envelopes, self)
end

---@package
function Intents:start_taking()
  self.taker = self.taker
    or LineTaker.start(self.lines, Lines.SENDS, {
      room = function(in_hand)
        return self.publisher:usable() and self.publisher:has_room(true) and MOST_IN_HAND - in_hand or 0
      end,
      rules = function()
        return RULES
      end,
      watching = function()
        return self.scanning or self.lines:size(Lines.SENDS) > 0
      end,
      on_taken = function(list)
        self:publish_taken(list)
      end,
    })
end

---For a scanner, which calls it at intervals: looks after the lines of sends, once there have been any.
function Intents:scan()
  if self.lines.owners[Lines.SENDS] and not self.scanning then
    self.scanning = true
    self:start_taking()
    self.taker:wake()
  end
end

---@return boolean
function Intents:idle()
  return not self.keyed.running and (not self.taker or self.taker:idle())
end

---A send that was taken from its line is ours already.
function Intents.take() end

---@param envelopes moonpost.Envelope[]
function Intents:forget(envelopes)
  for _, envelope in ipairs(envelopes) do
    self.taker:settle(envelope.taken, "finish")
  end
end

---@param envelope moonpost.Envelope
function Intents:leave(envelope)
  self.taker:settle(envelope.taken, "sleep", 0)
end

---@param envelope moonpost.Envelope
function Intents:postpone(envelope)
  self.taker:settle(envelope.taken, "sleep", envelope.delay, Envelope.write(envelope))
end

---Its key goes on.
---@param envelope moonpost.Envelope
function Intents:drop(envelope)
  self:forget { envelope }
end

return Intents
