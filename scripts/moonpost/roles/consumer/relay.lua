-- Sees the sends of a `msg:transaction` through to the broker, so that their delivery can be acked after that.
--
-- They are in the outbox like any staged send. But should Redis be lost, only a redelivery would stage them again, so
-- this is their home until the broker has them, and it never leaves them to a scanner because the broker is away.

local Outbox = require "moonpost.ledger.outbox"

-- A refused send that is to wait longer than this is left to the outbox, since a delivery cannot stay unacked for ever.
local LONGEST_WAIT_SECONDS, LOOK_SECONDS = 30, 0.1

---@class moonpost.Envelope
---@field from_inbox? boolean It was staged by a transaction that has committed.

---@class moonpost.Delivery
---@field owed? moonpost.Envelope[] Sends that must be confirmed before its ack.
---@field doubted? boolean

---@class moonpost.Relay: moonpost.Home
---@field package needs moonpost.ConsumerNeeds
---@field package owed integer
---@field package done fun()
local Relay = {}
Relay.__index = Relay

---Sorts what a delivery has staged. A send that is delayed, debounced or has a key can wait only in the ledger.
---@param staged moonpost.Staged
---@param others moonpost.Envelope[] Gets the sends that are handed on as usual.
---@return moonpost.Envelope[]? owed Those that need a relay.
function Relay.sort(staged, others)
  local owed
  for _, envelope in ipairs(staged.sends) do
    if envelope.from_inbox and not (envelope.delay or envelope.due_at or envelope.intent) then
      owed = owed or {}
      owed[#owed + 1] = envelope
    else
      others[#others + 1] = envelope
    end
  end
  return owed
end

---A worker that dies between its commit and the confirm leaves its sends in Redis alone. So a redelivery that finds its
---message done is kept until a scanner has had the time to publish them: if Redis is lost first, it then runs again.
---@param delivery moonpost.Delivery
---@param app moonpost.AppSpec
---@return number? seconds To keep it for.
function Relay.doubt(delivery, app)
  if delivery.redelivered and app.inbox.declared and not (delivery.doubted or delivery.taken) then
    delivery.doubted = true
    return Outbox.GRACE_SECONDS + 3
  end
end

---Does not wait.
---@param needs moonpost.ConsumerNeeds
---@param envelopes moonpost.Envelope[]
---@param done fun() Called once each is confirmed, or its failure is reported.
function Relay.start(needs, envelopes, done)
  needs.events:emit("accepted", envelopes)
  needs.outbox:take(envelopes)
  setmetatable({ needs = needs, owed = #envelopes, done = done }, Relay):publish(envelopes)
end

---@package
---@param envelopes moonpost.Envelope[]
function Relay:publish(envelopes)
  local needs = self.needs
  if needs.publisher:usable() and needs.publisher:has_room(true) then
    needs.publish(envelopes, self)
  else
    needs.loop:poll(LOOK_SECONDS, function()
      self:publish(envelopes)
    end)
  end
end

---@private
---@param count integer
function Relay:settled(count)
  self.owed = self.owed - count
  if count > 0 and self.owed == 0 then
    self.done()
  end
end

---They were taken at the start.
function Relay.take() end

---@param envelopes moonpost.Envelope[]
function Relay:forget(envelopes)
  self.needs.outbox:forget(envelopes)
  self:settled(#envelopes)
end

---@param envelope moonpost.Envelope
function Relay:leave(envelope)
  self.needs.loop:after(envelope.delay or LOOK_SECONDS, function()
    envelope.delay = nil
    self:publish { envelope }
  end)
end

---@param envelope moonpost.Envelope
function Relay:postpone(envelope)
  if envelope.delay <= LONGEST_WAIT_SECONDS then
    return self:leave(envelope)
  end
  self.needs.outbox:postpone(envelope)
  self:settled(1)
end

---@param envelope moonpost.Envelope
function Relay:drop(envelope)
  self:forget { envelope }
end

return Relay
