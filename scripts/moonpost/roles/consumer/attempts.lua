-- Runs the user's code for a delivery, and says what its end means.

local Item = require "moonpost.message.item"
local Message = require "moonpost.roles.consumer.message"
local effect = require "moonpost.clients.effect"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local gather = require "moonpost.roles.consumer.gather"
local guard = require "moonpost.app.guard"
local steps = require "moonpost.roles.consumer.steps"
local text = require "moonpost.text"
local transaction = require "moonpost.roles.consumer.transaction"
local undo = require "moonpost.roles.consumer.undo"
local waits = require "moonpost.roles.consumer.waits"

---One run of a handler. It is also the scope that the handler runs under.
---@class moonpost.Attempt: moonpost.Scope
---@field consumer moonpost.ConsumerRole
---@field delivery moonpost.Delivery
---@field number integer
---@field share moonpost.Share
---@field began number
---@field stolen number The share's count of that, when it began.
---@field history? moonpost.ClaimState
---@field staged? moonpost.Staged
---@field steps? moonpost.Steps
---@field ids? moonpost.StagedIds
---@field ended? boolean
---@field batch? moonpost.Attempt The scope of the list that it is in, for a batch handler.
---@field list? moonpost.Attempt[] In that scope.
---@field verdict? moonpost.Fault How it has ended by itself, while its list goes on.
---@field outage? boolean RabbitMQ or Redis was away while it used them.
---@field stalled? boolean One of them was slow to answer it.

---@class moonpost.AttemptFailure
---@field kind "retry"|"final"|"free"|"defer" The last two are not counted.
---@field text string
---@field trace string[]
---@field value? any What the handler raised.
---@field release? string That of the handler.
---@field wait? number Absent if the message is to stay here.
---@field chosen? boolean The wait is not one of the consumer's own, so no wait queue has it.
---@field alone? boolean The next run is to have nothing beside it.

local attempts = {}

---@param consumer moonpost.ConsumerRole
---@param delivery moonpost.Delivery
---@param number integer
---@return moonpost.Attempt
function attempts.begin(consumer, delivery, number)
  local generation, share = consumer.generation, consumer.share
  local attempt = {
    worker = generation.worker,
    generation = generation,
    timeout = consumer.spec.timeout,
    cpu = generation.app.limits.cpu,
    share = share,
    stolen = share.stolen,
    began = consumer.needs.loop.now(),
    traceparent = delivery.traceparent,
    consumer = consumer,
    delivery = delivery,
    number = number,
    attempt = nil,
  }
  attempt.attempt = attempt
  return attempt
end

---@param attempt moonpost.Attempt
---@param fault moonpost.Fault
---@return boolean excused Whether it failed through a server's outage, a stop, or other code that held the CPU.
function attempts.excused(attempt, fault)
  local err = errors.is(fault.value) and fault.value or {}
  if err.code == "unavailable" and not err.uncertain then
    effect.excuse_shortage(attempt) -- A mail or SQL server cannot be reached without a descriptor either.
  end
  if err.code == "interrupted" or (err.code ~= "retry" and attempt.outage) then
    return true
  end
  local stolen, lasted = attempt.share.stolen - attempt.stolen, attempt.consumer.needs.loop.now() - attempt.began
  return err.code == "timeout" and (attempt.stalled or (stolen > 0 and stolen >= lasted / 4))
end

---@param attempt moonpost.Attempt
---@param spec moonpost.ConsumerSpec
---@return number seconds
local function scheduled_wait(attempt, spec)
  local chance = spec.jitter > 0 and string.unpack("I2", attempt.consumer.needs.origin.host.random(2)) / 0xFFFF or 0.5
  return spec.retry[attempt.number] * (1 + spec.jitter * (2 * chance - 1))
end

---@param attempt moonpost.Attempt
---@param spec moonpost.ConsumerSpec
---@param fault moonpost.Fault
---@return moonpost.AttemptFailure
local function failure_of(attempt, spec, fault)
  local err, delivery = errors.is(fault.value) and fault.value or {}, attempt.delivery
  local failure = { kind = "final", text = fault.text, trace = fault.trace }
  failure.value, failure.release = fault.value, attempt.generation.release
  local doubt = attempt.steps and attempt.steps.doubt
  if doubt then
    failure.text = ("uncertain: step %s may or may not have happened: %s"):format(text.quote(doubt), fault.text)
  elseif err.permanent then
    return failure
  elseif err.code == "deferred" then
    failure.kind, failure.wait, failure.chosen = "defer", err.retry_after, true
  elseif attempts.excused(attempt.batch or attempt, fault) then
    failure.kind = "free"
  elseif faults.is_memory(fault) and not delivery.alone then
    -- All handlers and their garbage share one limit, so only a run alone after a collection shows whose fault this is.
    failure.kind, failure.alone = "free", true
  elseif delivery.probe then
    -- It goes to the back of the queue, so that one bad message cannot hold the breaker open.
    failure.kind, failure.wait = "free", 0
  elseif spec.retry[attempt.number] then
    local chosen = type(err.retry_after) == "number" and err.retry_after >= 0 and math.min(err.retry_after, 3e8) or nil
    failure.kind, failure.wait, failure.chosen = "retry", chosen or scheduled_wait(attempt, spec), chosen ~= nil
  end
  return failure
end

---Calls one of the consumer's functions that only look at a message.
---@param consumer moonpost.ConsumerRole
---@param delivery moonpost.Delivery
---@param fn function
---@return any result
---@return moonpost.AttemptFailure? failure
function attempts.ask(consumer, delivery, fn)
  local attempt = attempts.begin(consumer, delivery, 1)
  local msg = Message.new(attempt)
  attempt.ended, msg.id = true, delivery.name or not delivery.anonymous and delivery.id or nil --[[@as any]]
  local ok, result, err = attempt.generation:call(attempt, fn, msg)
  local fault = faults.outcome(ok, result, err)
  if fault then
    local free = attempts.excused(attempt, fault)
    return nil, { kind = free and "free" or "final", text = fault.text, trace = fault.trace }
  end
  return result
end

---@param consumer moonpost.ConsumerRole
---@param delivery moonpost.Delivery
---@param history? moonpost.ClaimState
---@return "final"|"free"? kind Of the failure, if the handler must not run.
---@return string? reason
local function obstacle(consumer, delivery, history)
  if history and history.done then
    -- The commit of a former holder has deleted the steps' results, so all of them would run again.
    return "free", "another worker has finished it"
  elseif history and history.waiting then
    return "free", "another worker has parked it" -- This run would take that wait for one that has ended.
  elseif history and history.uncertain then
    local reason = "uncertain: step %s may or may not have happened: its worker died or stalled"
    return "final", reason:format(text.quote(history.uncertain))
  elseif delivery.defect then
    return "final", text.clip(delivery.defect, 2000)
  elseif consumer.aborted then
    return "free", "the worker is stopping"
  end
end

---May wait.
---@param consumer moonpost.ConsumerRole
---@param delivery moonpost.Delivery
---@return moonpost.Attempt?
---@return moonpost.AttemptFailure? failure If the handler must not run.
function attempts.prepare(consumer, delivery)
  local spent, earlier = delivery.spent, delivery.attempt
  local history = delivery.history
  if history then
    delivery.history = nil
  elseif spent or (earlier and earlier.steps) then
    history = consumer.claims:state(delivery.digest) -- An earlier run under this lease may have added to it.
  end
  local kind, reason = obstacle(consumer, delivery, history)
  if kind then
    return nil, { kind = kind, text = reason or "", trace = {} }
  elseif earlier and delivery.alone then
    -- It has run out of memory here, and Lua's string functions ask for more without collecting first.
    collectgarbage()
  end
  if history and history.wait and delivery.taken then
    -- What it sent with a key before that wait must not be passed by what it sends now.
    consumer.needs.await_follow_up(delivery.consumer, delivery.digest)
  end
  local attempt = attempts.begin(consumer, delivery, (spent or 0) + 1)
  attempt.history, delivery.attempt = history, attempt
  return attempt
end

---After the handler has ended. May wait.
---@param attempt moonpost.Attempt
function attempts.finish(attempt)
  local needs = attempt.consumer.needs
  attempt.ended = true
  needs.events:emit("ended", attempt.delivery, needs.loop.now() - attempt.began)
  if attempt.steps then
    steps.finish(attempt)
  end
  if (attempt.batch or attempt).unanswered then
    transaction.finish(attempt.batch or attempt)
  end
end

---On success, and when it has begun a wait, the delivery has what the handler staged. May wait.
---@param attempt moonpost.Attempt
---@param fault? moonpost.Fault
---@return moonpost.AttemptFailure?
function attempts.judge(attempt, fault)
  local delivery = attempt.delivery
  if attempt.history or attempt.wait then
    fault = waits.conclude(attempt, fault)
  end
  if fault then
    return failure_of(attempt, attempt.consumer.spec, fault)
  elseif delivery.item and not attempt.wait and Item.read_mark(delivery.item, attempt.generation.app.name) then
    gather.stage_outcome(attempt)
  end
  local staged = attempt.staged
  if staged then
    local outbox = attempt.consumer.needs.outbox
    delivery.staged = staged
    delivery.follow_up = delivery.taken and outbox:stage_follow_up(delivery.consumer, delivery.digest, staged)
  end
end

---May wait.
---@param attempt moonpost.Attempt
---@param fault? moonpost.Fault
---@param failure? moonpost.AttemptFailure
function attempts.feed_breaker(attempt, fault, failure)
  if attempt.consumer.spec.breaker then
    local excused = failure and (failure.kind == "defer" or (failure.kind == "free" and not failure.wait))
    local neutral = excused or (fault and errors.is(fault.value) and fault.value.permanent)
    attempt.consumer.gate:feed(attempt.delivery, not fault and "s" or neutral and "n" or "f")
  end
end

---For a message that an operator has cancelled.
local function skip() end

---Runs the handler on one message. May wait.
---@param consumer moonpost.ConsumerRole
---@param delivery moonpost.Delivery
---@return moonpost.AttemptFailure?
function attempts.run(consumer, delivery)
  local attempt, failure = attempts.prepare(consumer, delivery)
  if attempt then
    consumer.needs.events:emit("started", delivery, attempt.number)
    local history = attempt.history
    local handler = history and history.cancelled and skip or consumer.spec.handler
    local fault = faults.outcome(attempt.generation:call(attempt, handler, Message.new(attempt)))
    if history or attempt.undo_reason then
      fault = undo.conclude(attempt, fault, Message.stop)
    end
    attempts.finish(attempt)
    failure = attempts.judge(attempt, fault)
    attempts.feed_breaker(attempt, failure and fault, failure)
  end
  return failure
end

---Gives up the handlers that still run, free of charge.
---@param consumer moonpost.ConsumerRole
function attempts.abort(consumer)
  consumer.aborted = true
  for _, delivery in ipairs(consumer.claims:leased()) do
    local attempt = delivery.attempt
    if attempt and not attempt.ended then
      guard.stop(attempt.batch or attempt, errors.new("interrupted", "the worker is stopping"))
    end
  end
end

return attempts
