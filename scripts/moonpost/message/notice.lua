-- A notice says that a message has failed for good. It travels through the failed queue as a parcel with the exact
-- message, and is stored as it came.

local Envelope = require "moonpost.message.envelope"
local Headers = require "moonpost.message.headers"
local Parcel = require "moonpost.message.parcel"
local content = require "moonpost.message.body"
local identity = require "moonpost.message.identity"
local native = require "moonpost.native"
local text = require "moonpost.text"

local MAX_ERROR, DIGEST_BYTES = 2000, 14
local MAX_FIELD, MAX_ROUND, LATEST = 16 * 1024, 1 << 31, 1e11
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
  step_places = "table",
  uncertain = "string",
  route = "string",
  exchange = "string",
  resend = "string",
  key = "string",
  raised = "string",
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
---@field step_places? table<string, integer>
---@field uncertain? string
---@field raised? string See message/raised.lua.
---@field route? string
---@field exchange? string
---@field key? string The key in whose line it was parked; empty for the line of messages without one.
---@field resend? string Marks a delivery that came anew from its sender and did not run, so that it is counted once.

---@class moonpost.StoredMessage
---@field body? string The exact bytes. A record of stage `write` has no message.
---@field data? any The JSON in the body, if there is any.
---@field headers table<string, any>
---@field properties moonpost.Properties

local Notice = {}

---@param delivery moonpost.Delivery
---@param queue string
---@param state moonpost.ClaimState What the ledger knows of its attempts.
---@param reason string
---@return moonpost.Notice
function Notice.of_delivery(delivery, queue, state, reason)
  local resent = not (delivery.token or delivery.redelivered or delivery.copied)
  return {
    resend = resent and ("%.6f %d"):format(delivery.since, delivery.tag) or nil,
    stage = "consume",
    id = delivery.name or delivery.id,
    message_id = delivery.id,
    digest = delivery.digest,
    consumer = delivery.consumer,
    queue = queue,
    key = delivery.taken and not delivery.defect and delivery.taken.key or delivery.taken and delivery.key or nil,
    routing_key = delivery.routing_key,
    round = delivery.round,
    error = reason,
    attempts = state.attempts,
    errors = state.errors,
    steps = state.steps,
    step_places = state.step_places,
    uncertain = state.uncertain,
    raised = state.raised,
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
---@param stored? boolean It comes from the failed store, where an earlier version took what is now past a limit.
---@return moonpost.Notice?
---@return string? reason
function Notice.read(parcel, stored)
  local fields, properties, body = Parcel.read(parcel)
  if not fields then
    return nil, properties
  end
  local notice = { properties = properties, body = body }
  local sound = fields.extras == nil or Envelope.read_extras(fields.extras, notice)
  for name, kind in pairs(FIELDS) do
    local value = fields[name]
    sound, notice[name] = sound and (value == nil or (math.type(value) or type(value)) == kind), value
    sound = sound and (stored or type(value) ~= "string" or #value <= MAX_FIELD)
  end
  sound = sound
    and STAGES[notice.stage]
    and notice.id
    and notice.error
    and #(notice.digest or "") == DIGEST_BYTES
    and (notice.stage == "consume") == (notice.consumer ~= nil)
    and (notice.stage ~= "check" or notice.check)
    and (stored or ((notice.round or 0) >= 0 and (notice.round or 0) < MAX_ROUND))
    and (stored or (notice.consumer or "none"):find "^[^@:]+$")
  if not sound then
    return nil, "it is no failure notice"
  end
  return notice
end

---@param notice moonpost.Notice?
---@param limits moonpost.Limits
---@return moonpost.StoredMessage
function Notice.message(notice, limits)
  local properties = Headers.visible(notice and native.amqp.decode_properties(notice.properties, false, 255))
  local message = { properties = properties, headers = properties.headers }
  if notice and not notice.hollow then
    message.body, message.data = notice.body, content.decode(notice.body, notice.properties, limits)
  end
  return message
end

---@param steps table<string, any>
---@param places? table<string, any>
---@return string[] names In the order in which they finished. Those of no known place, as Moonpost 0.1 left them, are last.
function Notice.step_order(steps, places)
  local names = native.json.array(text.keys(steps))
  local function place(name)
    return places and math.type(places[name]) == "integer" and places[name] or math.maxinteger
  end
  table.sort(names, function(a, b)
    return place(a) < place(b) or (place(a) == place(b) and a < b)
  end)
  return names
end

---What a notice says of the attempts, less any entry that makes no sense.
---@param notice moonpost.Notice?
---@return integer attempts
---@return moonpost.AttemptError[] errors
---@return table<string, any> steps
function Notice.history(notice)
  local given, errors, steps = notice or {}, native.json.array {}, {}
  for _, entry in ipairs(given.errors or {}) do
    local at = type(entry) == "table" and math.type(entry.at) and entry.at
    if at and at >= 0 and at < LATEST and math.type(entry.attempt) == "integer" and type(entry.error) == "string" then
      errors[#errors + 1] = { attempt = entry.attempt, at = at, error = entry.error }
    end
  end
  for name, result in pairs(given.steps or {}) do
    if type(name) == "string" and type(result) == "string" then
      steps[name] = native.json.decode(result, 200)
    end
  end
  return given.attempts or 0, errors, steps
end

return Notice
