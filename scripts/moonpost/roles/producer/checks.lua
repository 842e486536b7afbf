-- Check delivery on the sender's side: a check goes to a wait queue, and the message to its exchange.

local amqp = require("moonpost.native").amqp
local errors = require "moonpost.errors"
local queues = require "moonpost.message.queues"
local wire = require "moonpost.message.wire"

---The fields of a check, and of the resend command made from it. Its parcel carries the copy of the message.
---@class moonpost.CheckNote
---@field route string
---@field id string
---@field exchange string
---@field routing_key string
---@field extras moonpost.Extras
---@field number integer Which of the route's checks this is.

local checks = {}

---@param envelope moonpost.Envelope
---@return moonpost.CheckNote
local function first_check(envelope)
  local route, id, extras = envelope.route or "", envelope.id or "", envelope.extras or {}
  return {
    route = route,
    id = id,
    exchange = envelope.exchange,
    routing_key = envelope.routing_key,
    extras = extras,
    number = 1,
  }
end

---@param parcel string
---@return moonpost.CheckNote? check
---@return string properties Or the reason.
---@return string? body
function checks.read(parcel)
  local check, properties, body = wire.open_parcel(parcel)
  for _, name in ipairs(check and { "route", "id", "exchange", "routing_key" } or {}) do
    ---@cast check table
    if type(check[name]) ~= "string" or #check[name] > 255 then
      return nil, "it is no check"
    end
  end
  if check and not (math.type(check.number) == "integer" and check.number >= 0 and wire.has_check(check.extras)) then
    return nil, "it is no check"
  elseif check and not amqp.encode_table(check) then
    return nil, "it is no check that could be passed on"
  end
  return check, properties, body
end

---Publishes a check to the wait queue for its delay, and waits for the confirm.
---@param worker moonpost.Worker
---@param check moonpost.CheckNote
---@param properties string
---@param body string
---@param deadline? number
---@return true?
---@return moonpost.Error?
function checks.schedule(worker, check, properties, body, deadline)
  local target, seconds = queues.name(worker.app.name, "checks"), check.extras.check.after[check.number]
  local sent, err
  -- A wait queue that an operator has deleted is declared again for the second try.
  for _ = 1, 2 do
    local queue
    queue, err = worker.topology:wait_queue_for(target, seconds, deadline)
    if queue then
      sent, err = worker.publisher:send(wire.note(queue, check, properties, body), deadline)
    end
    if not (err and err.code == "refused") then
      break
    end
  end
  return sent, err
end

---Asks a producer to send a message again, or, after the last check, to decide its fate.
---@param worker moonpost.Worker
---@param check moonpost.CheckNote
---@param properties string
---@param body string
---@param deadline? number
---@return true?
---@return moonpost.Error?
function checks.command(worker, check, properties, body, deadline)
  return worker.publisher:send(wire.note(queues.name(worker.app.name, "resend"), check, properties, body), deadline)
end

---Confirms a message's first check, without the message.
---@param worker moonpost.Worker
---@param envelope moonpost.Envelope
---@param deadline? number
---@return true?
---@return moonpost.Error?
function checks.open(worker, envelope, deadline)
  return checks.schedule(worker, first_check(envelope), envelope.properties, envelope.body, deadline)
end

---Publishes a message and its first check together. Once the check is confirmed the message cannot be lost, so a
---refusal of the message itself only means that it arrives later, by a resend.
---@param worker moonpost.Worker
---@param envelope moonpost.Envelope
---@param deadline? number
---@return true?
---@return moonpost.Error?
function checks.send(worker, envelope, deadline)
  if envelope.extras.hollow then
    local command = first_check(envelope)
    command.number = 0
    local opened, err = checks.open(worker, envelope, deadline)
    if not opened then
      return nil, err
    end
    return checks.command(worker, command, envelope.properties, "", deadline)
  end
  local publisher = worker.publisher
  local early = publisher:await_room() and publisher:begin(envelope)
  local opened, err = checks.open(worker, envelope, deadline)
  if not opened then
    ---@cast err moonpost.Error
    return nil, errors.new(err.code, err.message, { uncertain = err.uncertain or early ~= false })
  end
  local sent, refusal = publisher:send(envelope, deadline, early or nil)
  if not sent then
    worker.log:warn(
      "only the check got through, so a resend will follow: " .. tostring(refusal),
      { id = envelope.id, route = envelope.route }
    )
  end
  return true
end

return checks
