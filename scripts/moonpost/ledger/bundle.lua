-- Sends that were accepted together, and share one outbox record.
--
-- Redis then pays for a batch what it would for a message. The record is deleted once all of them are confirmed. Each
-- message still has a token of its own, and a script that is given one first splits the bundle into single records.

local wire = require "moonpost.message.wire"

-- Confirmed messages wait this long for the others, which is well within the time that the record is left to us.
local PATIENCE_SECONDS = 0.25

---@class moonpost.Bundle
---@field token string 14 bytes, of which the last two count its messages. A message's token adds its place.
---@field confirmed string[] The tokens of the messages that wait for the others.
---@field package size integer
---@field package loop moonpost.Loop
---@field package forget fun(entry: string|moonpost.Bundle)
---@field package timer? moonpost.Timer
---@field package broken? boolean
local Bundle = {}
Bundle.__index = Bundle

---@type string[]
local PLACES = {}

---Gives the envelopes their tokens.
---@param ledger moonpost.Ledger
---@param envelopes moonpost.Envelope[]
---@param forget fun(entry: string|moonpost.Bundle) Deletes one message's record by its token, or the whole.
---@return moonpost.Bundle
---@return string record
function Bundle.new(ledger, envelopes, forget)
  local size = #envelopes
  local token = ledger.ids:token():sub(-12) .. string.pack(">I2", size)
  local self = setmetatable({ token = token, size = size, confirmed = {}, loop = ledger.loop, forget = forget }, Bundle)
  for place = #PLACES + 1, size do
    PLACES[place] = string.pack(">I2", place)
  end
  for place = 1, size do
    local envelope = envelopes[place]
    envelope.token, envelope.bundle = token .. PLACES[place], self
  end
  return self, wire.bundle(envelopes)
end

---From here on its messages are forgotten one by one.
function Bundle:break_up()
  self.broken = true
  for _, token in ipairs(self.confirmed) do
    self.forget(token)
  end
end

---@param token string Of one of its messages, once for each.
function Bundle:confirm(token)
  if self.broken then
    return self.forget(token)
  end
  local count = #self.confirmed + 1
  self.confirmed[count] = token
  if count == 1 then
    self.timer = self.loop:after(PATIENCE_SECONDS, self.break_up, self)
  elseif count == self.size then
    self.timer:cancel()
    self.forget(self)
  end
end

return Bundle
