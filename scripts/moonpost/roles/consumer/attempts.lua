-- Runs the user's code for a delivery, and says what its end means.

local Claims = require "moonpost.ledger.claims"
local Message = require "moonpost.roles.consumer.message"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local outgoing = require "moonpost.message.outgoing"
local steps = require "moonpost.roles.consumer.steps"
local text = require "moonpost.text"
local wire = require "moonpost.message.wire"

---One run of a handler. It is also the scope that the handler runs under.
---@class moonpost.Attempt: moonpost.Scope
---@field intake moonpost.Intake
---@field delivery moonpost.Delivery
---@field number integer
---@field history? moonpost.ClaimState
---@field staged? moonpost.Staged
---@field steps? moonpost.Steps
---@field ended? boolean
---@field outage? boolean RabbitMQ or Redis was away while it used them.
---@field stalled? boolean One of them was slow to answer it.

---@class moonpost.AttemptFailure
---@field kind "retry"|"final"|"free"
---@field text string
---@field trace string[]
---@field wait? number Absent if the message is to stay here.
---@field chosen? boolean The wait is not one of the consumer's own, so no wait queue has it.

local attempts = {}

---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
---@param number integer
---@return moonpost.Attempt
local function begin(intake, delivery, number)
  local worker = intake.worker
  local generation = intake.generation
  local attempt = {
    worker = worker,
    generation = generation,
    timeout = intake.spec.timeout,
    cpu = generation.app.limits.cpu,
    traceparent = delivery.traceparent,
    intake = intake,
    delivery = delivery,
    number = number,
    attempt = nil,
  }
  attempt.attempt = attempt
  return attempt
end

---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
local function ask_identity(intake, delivery)
  local attempt = begin(intake, delivery, 1)
  attempt.ended = true
  local ok, name, err = attempt.generation:call(attempt, intake.spec.id, Message.new(attempt))
  local fault = faults.outcome(ok, name, err)
  if not fault then
    ok, name = pcall(outgoing.id, attempt.generation.app, name)
  end
  if fault or not ok then
    delivery.defect = "the consumer's `id` function failed: " .. (fault and fault.text or tostring(name))
  else
    delivery.name = name
  end
end

---Gives a delivery its identity. One that no handler should see gets a defect, and is then rejected.
---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
function attempts.identify(intake, delivery)
  local limits = intake.generation.app.limits
  wire.read(delivery, limits.nesting)
  local id = delivery.id
  if #delivery.body > limits.body then
    delivery.defect = ("the body has %d bytes, and the limit is %d (limits.body)"):format(#delivery.body, limits.body)
  elseif id and #id > limits.id then
    delivery.defect = ("the id has %d bytes, and the limit is %d (limits.id)"):format(#id, limits.id)
  end
  if intake.spec.id and not delivery.defect then
    ask_identity(intake, delivery)
  end
  if not id or #id > 255 then
    id = intake.worker.ids:uuid()
    delivery.id, delivery.anonymous = id, true
  end
  delivery.digest = delivery.name and wire.custom_identity(delivery.name) or wire.identity(delivery.routing_key, id)
end

---@param attempt moonpost.Attempt
---@param spec moonpost.ConsumerSpec
---@param fault moonpost.Fault
---@return moonpost.AttemptFailure
local function judge(attempt, spec, fault)
  local err = errors.is(fault.value) and fault.value or {}
  local failure = { kind = "final", text = fault.text, trace = fault.trace }
  local doubt = attempt.steps and attempt.steps.doubt
  if doubt then
    failure.text = ("uncertain: step %s may or may not have happened: %s"):format(text.quote(doubt), fault.text)
  elseif err.code == "anonymous" then
    failure.kind, failure.wait = "free", 0
  elseif err.permanent then
    return failure
  elseif err.code == "interrupted" or (err.code ~= "retry" and attempt.outage) then
    failure.kind = "free"
  elseif err.code == "timeout" and attempt.stalled then
    failure.kind = "free"
  elseif attempt.delivery.probe then
    -- It goes to the back of the queue, so that one bad message cannot hold the breaker open.
    failure.kind, failure.wait = "free", 0
  elseif spec.retry[attempt.number] then
    local chosen = type(err.retry_after) == "number" and err.retry_after >= 0 and math.min(err.retry_after, 3e8) or nil
    failure.kind, failure.wait, failure.chosen = "retry", chosen or spec.retry[attempt.number], chosen ~= nil
  end
  return failure
end

---On success the delivery has what the handler staged.
---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
---@return moonpost.AttemptFailure? failure
function attempts.run(intake, delivery)
  local worker, spent = intake.worker, delivery.spent
  local history = spent and Claims.inspect(worker.ledger, intake.spec.name, delivery.digest)
  local attempt, spec = begin(intake, delivery, (spent or 0) + 1), intake.spec
  attempt.history = history
  if history and history.done then
    -- The commit of a former holder has deleted the steps' results, so all of them would run again.
    return { kind = "free", text = "another worker has finished it", trace = {} }
  elseif history and history.uncertain then
    local reason = "uncertain: step %s may or may not have happened: its worker died or stalled"
    return { kind = "final", text = reason:format(text.quote(history.uncertain)), trace = {} }
  elseif delivery.defect then
    return { kind = "final", text = text.clip(delivery.defect, 2000), trace = {} }
  elseif intake.aborted then
    return { kind = "free", text = "the worker is stopping", trace = {} }
  end

  local now = worker.loop.now
  local started = now()
  intake:started(delivery, attempt)
  local fault = faults.outcome(attempt.generation:call(attempt, spec.handler, Message.new(attempt)))
  attempt.ended = true
  intake:ended(delivery, now() - started)
  if attempt.steps then
    steps.finish(attempt)
  end
  local failure = fault and judge(attempt, spec, fault)
  if spec.breaker then
    local neutral = fault and (attempt.outage or (errors.is(fault.value) and fault.value.permanent))
    intake.gate:feed(delivery, not fault and "s" or neutral and "n" or "f")
  end
  delivery.staged = not failure and attempt.staged or nil
  return failure
end

return attempts
