-- Sends that were accepted together, and share one outbox record.
--
-- One record holds many sends, so Redis writes and deletes one entry per batch. It is deleted once all of them are
-- confirmed. If they fare differently the bundle is broken up: each gets a token of its own, and a script that is given
-- such a token first splits the stored record.

-- Confirmed messages wait this long for the others, which is well within the time that the record is left to us.
local PATIENCE_SECONDS = 0.5

---@class moonpost.Bundle
---@field token string 14 bytes, of which the last two count its messages. A message's token adds its place.
---@field size integer
---@field partition integer
---@field package envelopes moonpost.Envelope[] Those that are confirmed no longer point to the bundle.
---@field package unconfirmed integer
---@field package in_flight table<string, true>
---@field package loop moonpost.Loop
---@field package forget fun(record: moonpost.Envelope|moonpost.Bundle)
---@field package timer? moonpost.Timer
local Bundle = {}
Bundle.__index = Bundle

Bundle.TOKEN_BYTES = 14
---The scripts read no larger count from a token.
Bundle.MAX_SIZE = 1000

---@param ledger moonpost.Ledger
---@param envelopes moonpost.Envelope[] Of one partition.
---@param in_flight table<string, true> The outbox's.
---@param forget fun(record: moonpost.Envelope|moonpost.Bundle) Deletes one message's record, or the whole.
---@return moonpost.Bundle
function Bundle.new(ledger, envelopes, in_flight, forget)
  local size = #envelopes
  local self = setmetatable({
    token = ledger.ids:token():sub(-12) .. string.pack(">I2", size),
    size = size,
    partition = envelopes[1].partition,
    envelopes = envelopes,
    unconfirmed = size,
    in_flight = in_flight,
    loop = ledger.loop,
    forget = forget,
  }, Bundle)
  for place = 1, size do
    envelopes[place].bundle = self
  end
  return self
end

---From here on each of its messages is a record of its own.
function Bundle:break_up()
  local in_flight = self.in_flight
  if self.timer then
    self.timer:cancel()
  end
  for place, envelope in ipairs(self.envelopes) do
    envelope.token = self.token .. string.pack(">I2", place)
    in_flight[envelope.token] = in_flight[self.token]
    if envelope.bundle then
      envelope.bundle = nil
    else
      self.forget(envelope)
    end
  end
  in_flight[self.token] = nil
end

---@param envelopes moonpost.Envelope[] Confirmed, each for the first time.
---@param place integer Of one of its messages. It also takes those of its own that follow.
---@return integer following The place after them.
function Bundle:confirm(envelopes, place)
  local envelope, unconfirmed = envelopes[place], self.unconfirmed
  while envelope and envelope.bundle == self do
    envelope.bundle, unconfirmed, place = nil, unconfirmed - 1, place + 1
    envelope = envelopes[place]
  end
  self.unconfirmed = unconfirmed
  self.timer = self.timer or self.loop:after(PATIENCE_SECONDS, self.break_up, self)
  if unconfirmed == 0 then
    self.timer:cancel()
    self.forget(self)
  end
  return place
end

return Bundle
