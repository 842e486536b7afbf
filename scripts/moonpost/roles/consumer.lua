-- The consumer: what happens to one delivery, from its claim to its ack.
--
-- A delivery is acked only once its next home has it: the done mark, a wait queue, the outbox or the failed queue.
-- One that cannot be settled yet goes back to its intake, unacked.
--
-- The three stages at the end of this file follow one another, with a batched script call between each two. A stage
-- returns nothing once the delivery is acked, the seconds after which to claim it again, or ONWARD.

local Claims = require "moonpost.ledger.claims"
local Failures = require "moonpost.ledger.failures"
local attempts = require "moonpost.roles.consumer.attempts"
local duration = require "moonpost.duration"
local queues = require "moonpost.message.queues"
local wire = require "moonpost.message.wire"

-- A retry that is nearly due waits here; a longer wait would hold a place in the prefetch.
local NEARLY_DUE, BUSY_SECONDS, OUTAGE_SECONDS = 1, 1, 1

---@class moonpost.Delivery
---@field channel moonpost.Channel
---@field tag integer
---@field redelivered boolean
---@field exchange string
---@field routing_key string The original one.
---@field properties string Encoded.
---@field body string
---@field decoded? moonpost.Properties
---@field defect? string Why no handler can be given it.
---@field id string Empty until it is identified, as is `digest`.
---@field anonymous? boolean Its id was made up here, and is not yet in the message.
---@field name? string What the consumer's `id` function calls it.
---@field digest string Its identity.
---@field round? integer Absent for round 0.
---@field replay_of? string The failure record that it was replayed from.
---@field receipt_to? string
---@field route? string
---@field traceparent? string
---@field token? string Its lease.
---@field alone? boolean It has outlived two workers, and so runs with nothing beside it.
---@field probe? boolean It tests whether an open breaker can close.
---@field staged? moonpost.Staged
---@field spent? integer Its attempts before this one; absent if the ledger knows nothing of it.
---@field waits? integer How often it has found a live lease.
---@field slot? "running" It holds one of the consumer's slots.

local consumer = {}

---The delivery is with the ledger, which passes it to the next stage.
local ONWARD = math.huge
consumer.ONWARD = ONWARD

---Puts a copy of a delivery in the outbox, to come back after a while.
---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
---@param seconds number
local function park(intake, delivery, seconds)
  local producer, copy = intake.worker.producer, wire.copy(delivery, intake.spec.queue)
  copy.due, copy.at = duration.milliseconds(seconds), intake.worker.host.time() + seconds
  producer.outbox:park(copy)
  producer:hand_on(copy)
end

---Publishes a copy of a delivery to the wait queue for this delay; the outbox stands in if the broker refuses it.
---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
---@param seconds number
local function postpone(intake, delivery, seconds)
  local worker, queue, err = intake.worker, intake.spec.queue, nil ---@type moonpost.Worker, string?, any
  if seconds > 0 then
    queue, err = worker.topology:wait_queue_for(intake.spec.queue, seconds)
  end
  if queue then
    err = select(2, worker.publisher:send(wire.copy(delivery, queue)))
  end
  if err then
    intake:log("warn", "the retry waits in the outbox, since " .. err.message, delivery)
    park(intake, delivery, seconds)
  end
end

---Acks a delivery that is done or has failed for good, after its receipt if the sender asked for one.
---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
local function conclude(intake, delivery)
  if delivery.receipt_to then
    intake:release(delivery)
    intake.receipts:send(delivery)
  end
  delivery.channel:ack(delivery.tag)
end

---A replay can have another identity than the record it came from, since an `id` function may have been mended.
---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
---@return string? ref Of a record that nothing else would resolve.
local function former_record(intake, delivery)
  local ref = delivery.replay_of
  return ref and ref ~= Failures.ref(intake.spec.name, delivery.digest) and ref or nil
end

---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
local function succeed(intake, delivery)
  local former = delivery.replay_of and former_record(intake, delivery)
  if former then
    intake.worker.failures:resolve(former)
  end
  conclude(intake, delivery)
end

---Publishes the failure notice, with what the ledger knows of the attempts.
---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
---@param crashed? boolean
local function give_up(intake, delivery, crashed)
  local worker, spec = intake.worker, intake.spec
  local state = Claims.inspect(worker.ledger, spec.name, delivery.digest) --[[@as moonpost.ClaimState]]
  local last = state.errors[#state.errors]
  local reason = last and last.error or "its attempts are used up"
  if crashed then
    reason = ("its worker died or stalled %d times while handling it"):format(state.lapses)
    intake:log("error", "failed for good: " .. reason, delivery)
  end
  ---@type moonpost.Notice
  local notice = {
    stage = "consume",
    id = delivery.name or delivery.id,
    message_id = delivery.id,
    digest = delivery.digest,
    consumer = spec.name,
    queue = spec.queue,
    routing_key = delivery.routing_key,
    round = delivery.round,
    error = reason,
    attempts = state.attempts,
    errors = state.errors,
    steps = state.steps,
    uncertain = state.uncertain,
  }
  local failed_queue = queues.name(worker.app.name, "failed")
  worker.producer:report(wire.note(failed_queue, notice, delivery.properties, delivery.body))
  local former = former_record(intake, delivery)
  local superseded = former and worker.failures:get(former)
  if superseded and superseded.status == "replaying" then
    worker.failures:discard(superseded)
  end
  conclude(intake, delivery)
end

---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
---@param failure moonpost.AttemptFailure
---@return number? again
local function fail(intake, delivery, failure)
  local ours = intake.claims:fail(delivery, failure.kind, failure.kind == "retry" and failure.wait or 0, failure.text)
  intake:release(delivery)
  if not ours then
    return 0
  end
  intake:count(({ retry = "retried", final = "failed", free = "excused" })[failure.kind], delivery, failure)
  if failure.kind == "final" then
    give_up(intake, delivery)
    return nil
  elseif not failure.wait then
    intake:outlast_block(delivery)
    return OUTAGE_SECONDS
  end
  (failure.chosen and park or postpone)(intake, delivery, failure.wait)
  delivery.channel:ack(delivery.tag)
end

---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
---@return number? again
function consumer.claim(intake, delivery)
  if delivery.digest == "" then
    attempts.identify(intake, delivery)
    if delivery.anonymous and delivery.redelivered and not delivery.name then
      -- Without an id in the message itself, one that kills its worker would count as new each time.
      intake:release(delivery)
      postpone(intake, delivery, 0)
      delivery.channel:ack(delivery.tag)
      return nil
    end
  end
  intake.claims:claim(delivery)
  return ONWARD
end

---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
---@param verdict moonpost.Verdict
---@param number integer
---@return number? again
function consumer.claimed(intake, delivery, verdict, number)
  if verdict == "run" then
    delivery.spent = number
    local failure = attempts.run(intake, delivery)
    if failure then
      return fail(intake, delivery, failure)
    end
    intake.claims:commit(delivery)
    return ONWARD
  end

  intake:release(delivery) -- Before `alone` changes below, since it says how the slot was taken.
  if verdict == "done" then
    intake:count("duplicate", delivery)
    succeed(intake, delivery)
  elseif verdict == "stale" then
    conclude(intake, delivery)
  elseif verdict == "spent" or verdict == "crashed" then
    give_up(intake, delivery, verdict == "crashed")
  elseif verdict == "busy" then
    -- Never acked away: the lease's holder may be dead, and this the only copy.
    delivery.waits = (delivery.waits or 0) + 1
    return math.min(BUSY_SECONDS, 0.01 * 2 ^ delivery.waits)
  elseif verdict == "suspect" then
    delivery.alone = true
    return 0
  elseif number / 1000 <= NEARLY_DUE then
    return number / 1000
  else
    park(intake, delivery, number / 1000)
    delivery.channel:ack(delivery.tag)
  end
end

---@param intake moonpost.Intake
---@param delivery moonpost.Delivery
---@param first? boolean No other run of the message had committed.
---@param refusal? string The error of a staged write that Redis refused.
function consumer.committed(intake, delivery, first, refusal)
  local worker, staged = intake.worker, delivery.staged
  local sends = first and staged and staged.sends
  if sends then
    for _, envelope in ipairs(sends) do
      worker.producer:trace(envelope, "accepted")
      worker.producer:hand_on(envelope)
    end
  end
  if refusal then
    intake:log("error", refusal, delivery)
  end
  intake:count(first and "done" or "duplicate", delivery)
  if (refusal or delivery.spent) and worker.parts.hooks then
    worker.parts.hooks:expect()
  end
  succeed(intake, delivery)
end

return consumer
