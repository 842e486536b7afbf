-- The producer's part in a check: sends a message again under its id, and decides the last check.

local Check = require "moonpost.message.check"
local Failures = require "moonpost.ledger.failures"
local Headers = require "moonpost.message.headers"
local faults = require "moonpost.app.faults"
local identity = require "moonpost.message.identity"
local outgoing = require "moonpost.message.outgoing"

local HOOK_SECONDS = 30

---@class moonpost.ResenderNeeds
---@field log moonpost.Log
---@field events moonpost.Events
---@field origin moonpost.Origin
---@field failures moonpost.Failures
---@field publisher moonpost.Publisher
---@field take_queue moonpost.TakeQueue
---@field fail fun(envelope: moonpost.Envelope, stage: string, reason: string) The producer's.

---@class moonpost.Resender: moonpost.Part, moonpost.ResenderNeeds
---@field package generation moonpost.Generation
---@field package own_queue? moonpost.OwnQueue
local Resender = {}
Resender.__index = Resender

---Asks the route's `resend` hook for the message.
---@package
---@param check moonpost.DueCheck
---@return moonpost.Envelope? message
---@return string? reason
---@return boolean? rolled_back
function Resender:ask(check)
  local generation = self.generation
  local app, route = generation.app, generation.app.routes[check.route]
  if not (route and route.resend) then
    return nil, "the route has no `resend` hook"
  end
  local scope = generation:scope(HOOK_SECONDS)
  scope.traceparent = Headers.context(check.properties)
  local ok, data, err = generation:call(scope, route.resend, check.id)
  local fault = faults.outcome(ok, data, err)
  if fault then
    return nil, "the `resend` hook failed: " .. fault.text
  elseif data == nil or rawequal(data, outgoing.ROLLED_BACK) then
    return nil, "the `resend` hook returned " .. (data and "ROLLED_BACK" or "nil"), data ~= nil
  end
  local built, message = pcall(function()
    return outgoing.again(self.origin, app, route, check.id, check.properties, outgoing.body(app, data))
  end)
  return built and message or nil, not built and "the `resend` hook's result: " .. tostring(message) or nil
end

---@package
---@param parcel string
---@return string? defect
function Resender:take(parcel)
  local check, defect = Check.read(parcel)
  if not check then
    return defect
  end
  local plan = check.check
  local fresh, reason, rolled_back = self:ask(check)
  local message, whole = fresh or check, fresh ~= nil or not check.hollow

  if check.number < #plan.after then
    -- Whatever goes wrong here, the next check is already confirmed.
    local sent, err = nil, reason --[[@as any]]
    if whole then
      sent, err = self.publisher:send(message)
    end
    local why = not sent and { reason = tostring(err), expected = rolled_back and not whole } or nil
    self.events:emit(sent and "resent" or "not_resent", check, why)
  elseif rolled_back and not whole then
    self.log:info("dropped, since its transaction was rolled back", { id = check.id, route = check.route })
    if check.round then
      self.failures:resolve(Failures.ref("@check", identity.of(check.route, check.id)))
    end
  else
    local why = ("no receipt from all of %s after %d checks"):format(table.concat(plan.expect, ", "), #plan.after)
    message.check, message.round, message.hollow, message.failure = plan, check.round, not whole or nil, nil
    self.fail(message, "check", whole and why or why .. ", and " .. reason)
  end
end

---@param needs moonpost.ResenderNeeds Becomes the resender.
---@return moonpost.Resender
function Resender.start(needs)
  return setmetatable(needs, Resender) --[[@as moonpost.Resender]]
end

---@param app moonpost.AppSpec
---@param generation moonpost.Generation
function Resender:apply(app, generation)
  self.generation = generation
  if app.checked and not self.own_queue then
    self.own_queue = self.take_queue("resend", function(body)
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
