-- A notice says that a message has failed for good. It travels through the failed queue as a parcel with the exact
-- message, and is stored as it came.

local Envelope = require "moonpost.message.envelope"
local Parcel = require "moonpost.message.parcel"
local identity = require "moonpost.message.identity"
local text = require "moonpost.text"

local MAX_ERROR, DIGEST_BYTES = 2000, 14
local STAGES = { consume = true, publish = true, check = true }

---The stored fields, with the type of each.
local FIELDS = {
  stage = "string",
  id = "string",
  digest = "string",
  error = "string",
  round = "integer",
  routing_key = "string",
  consumer = "string",
  queue = "string",
  message_id = "string",
  attempts = "integer",
  errors = "table",
  steps = "table",
  uncertain = "string",
  route = "string",
  exchange = "string",
}

---@class moonpost.Notice: moonpost.Extras
---@field stage "consume"|"publish"|"check"
---@field id string
---@field digest string
---@field error string
---@field properties string The message's, encoded.
---@field body string
---@field routing_key? string
---@field consumer? string
---@field queue? string
---@field message_id? string What the broker knows it by, where the consumer's `id` function gave `id`.
---@field attempts? integer
---@field errors? moonpost.AttemptError[]
---@field steps? table<string, string>
---@field uncertain? string
---@field route? string
---@field exchange? string

local Notice = {}

---@param delivery moonpost.Delivery
---@param queue string
---@param state moonpost.ClaimState What the ledger knows of its attempts.
---@param reason string
---@return moonpost.Notice
function Notice.of_delivery(delivery, queue, state, reason)
  return {
    stage = "consume",
    id = delivery.name or delivery.id,
    message_id = delivery.id,
    digest = delivery.digest,
    consumer = delivery.consumer,
    queue = queue,
    routing_key = delivery.routing_key,
    round = delivery.round,
    error = reason,
    attempts = state.attempts,
    errors = state.errors,
    steps = state.steps,
    uncertain = state.uncertain,
    properties = delivery.properties,
    body = delivery.body,
  }
end

---@param envelope moonpost.Envelope With an id.
---@param stage "publish"|"check"
---@param reason string
---@return moonpost.Notice
function Notice.of_send(envelope, stage, reason)
  local id = assert(envelope.id)
  return {
    stage = stage,
    id = id,
    digest = identity.of(envelope.route or "", id),
    error = text.clip(envelope.source and envelope.source .. ": " .. reason or reason, MAX_ERROR),
    route = envelope.route,
    exchange = envelope.exchange,
    routing_key = envelope.routing_key,
    attempts = envelope.attempts,
    check = envelope.check,
    hollow = envelope.hollow,
    round = envelope.round,
    failure = envelope.failure,
    properties = envelope.properties,
    body = envelope.body,
  }
end

---@param notice moonpost.Notice
---@return string parcel
function Notice.write(notice)
  local fields = { extras = notice.stage ~= "consume" and Envelope.write_extras(notice) or nil }
  for name in pairs(FIELDS) do
    fields[name] = notice[name]
  end
  return Parcel.write(fields, notice.properties, notice.body)
end

---@param parcel string
---@return moonpost.Notice?
---@return string? reason
function Notice.read(parcel)
  local fields, properties, body = Parcel.read(parcel)
  if not fields then
    return nil, properties
  end
  local notice = { properties = properties, body = body }
  local sound = fields.extras == nil or Envelope.read_extras(fields.extras, notice)
  for name, kind in pairs(FIELDS) do
    local value = fields[name]
    sound, notice[name] = sound and (value == nil or (math.type(value) or type(value)) == kind), value
  end
  sound = sound
    and STAGES[notice.stage]
    and notice.id
    and notice.error
    and #(notice.digest or "") == DIGEST_BYTES
    and (notice.stage == "consume") == (notice.consumer ~= nil)
    and (notice.stage ~= "check" or notice.check)
  if not sound then
    return nil, "it is no failure notice"
  end
  return notice
end

return Notice
