-- The producer's part in a check: sends a message again under its id, and decides the last check.

local Failures = require "moonpost.ledger.failures"
local OwnQueue = require "moonpost.worker.own_queue"
local checks = require "moonpost.roles.producer.checks"
local faults = require "moonpost.app.faults"
local outgoing = require "moonpost.message.outgoing"
local wire = require "moonpost.message.wire"

local HOOK_SECONDS = 30

---@class moonpost.Resender: moonpost.Part
---@field package worker moonpost.Worker
---@field package own_queue? moonpost.OwnQueue
local Resender = {}
Resender.__index = Resender

---Asks the route's `resend` hook for the message.
---@package
---@param check moonpost.CheckNote
---@param properties string
---@return moonpost.Envelope? message
---@return string? reason
---@return boolean? rolled_back
function Resender:ask(check, properties)
  local worker = self.worker
  local generation, route = worker.generation, worker.app.routes[check.route]
  if not (route and route.resend) then
    return nil, "the route has no `resend` hook"
  end
  local ok, data, err = generation:call(generation:scope(HOOK_SECONDS), route.resend, check.id)
  local fault = faults.outcome(ok, data, err)
  if fault then
    return nil, "the `resend` hook failed: " .. fault.text
  elseif data == nil or rawequal(data, outgoing.ROLLED_BACK) then
    return nil, "the `resend` hook returned " .. (data and "ROLLED_BACK" or "nil"), data ~= nil
  end
  local built, message = pcall(function()
    return outgoing.again(worker, route, check.id, properties, outgoing.body(worker.app, data))
  end)
  return built and message or nil, not built and "the `resend` hook's result: " .. tostring(message) or nil
end

---@package
---@param parcel string
---@return string? defect
function Resender:take(parcel)
  local check, properties, body = checks.read(parcel)
  if not (check and body) then
    return properties
  end
  local worker, extras = self.worker, check.extras
  local plan, fields = assert(extras.check), { id = check.id, route = check.route }
  local fresh, reason, rolled_back = self:ask(check, properties)
  ---@type moonpost.Envelope
  local message = fresh
    or {
      route = check.route,
      id = check.id,
      exchange = check.exchange,
      routing_key = check.routing_key,
      properties = properties,
      body = body,
    }
  local whole = fresh ~= nil or not extras.hollow

  if check.number < #plan.after then
    -- Whatever goes wrong here, the next check is already confirmed.
    local sent, err = nil, reason --[[@as any]]
    if whole then
      sent, err = worker.publisher:send(message)
    end
    worker.producer:trace(message, sent and "resent" or "not resent", err and tostring(err))
    worker.log:write(
      rolled_back and not whole and "debug" or sent and "info" or "warn",
      sent and "resent" or "not resent: " .. tostring(err),
      fields
    )
  elseif rolled_back and not whole then
    worker.log:info("dropped, since its transaction was rolled back", fields)
    if extras.round then
      worker.failures:resolve(Failures.ref("@check", wire.identity(check.route, check.id)))
    end
  else
    local why = ("no receipt from all of %s after %d checks"):format(table.concat(plan.expect, ", "), #plan.after)
    message.extras = { check = plan, round = extras.round, hollow = not whole or nil }
    worker.producer:report(worker.producer:notice(message, "check", whole and why or why .. ", and " .. reason))
  end
end

---@param worker moonpost.Worker
---@return moonpost.Resender
function Resender.start(worker)
  return setmetatable({ worker = worker }, Resender)
end

---@param app moonpost.AppSpec
function Resender:apply(app)
  if app.checked and not self.own_queue then
    self.own_queue = OwnQueue.new(self.worker, "resend", function(body)
      return self:take(body)
    end)
  end
end

---@return boolean
---@return moonpost.Error?
function Resender:ready()
  if self.own_queue then
    return self.own_queue:ready()
  end
  return true
end

function Resender:stop()
  if self.own_queue then
    self.own_queue:stop()
  end
end

---@return boolean
function Resender:idle()
  return not self.own_queue or self.own_queue:idle()
end

return Resender
