-- The consumer: what happens to a message from its delivery to its ack.
--
-- Deliveries pass through these stages, a list at a time:
--
--   identify   read the id and our headers, and make the digest by which the ledger knows the message
--              (with `ordered` or `per_key`, it then waits in its key's line in the ledger: see consumer/keys.lua)
--   admit      wait in line for a slot, and for the rate limit and the breaker
--   claim      ask the ledger, which leases the message to us or gives a verdict on why it must not run
--   run        call the handler, with one message or with a list (consumer/batches.lua)
--              A handler that waits commits too, and is parked until consumer/waker.lua brings it back to `admit`.
--   settle     commit; or count the failed attempt, and pass the message on to its retry or to the failed queue
--   ack        let the broker forget it
--
-- A delivery is acked only once its next home has it: the done mark, a wait queue, the outbox or the failed queue.
-- Attempts are counted in the ledger, per round. A retry, and a replay from roles/failed.lua, is a copy of the message
-- that arrives here like any other; a replay carries the next round, which starts the count again.
-- consumer/lifecycle.lua puts a consumer together.

local Failures = require "moonpost.ledger.failures"
local Keys = require "moonpost.roles.consumer.keys"
local Notice = require "moonpost.message.notice"
local Raised = require "moonpost.message.raised"
local Relay = require "moonpost.roles.consumer.relay"
local Waker = require "moonpost.roles.consumer.waker"
local identify = require "moonpost.roles.consumer.identify"

-- How long a delivery is set aside here. A retry that is due later than the first of these waits in the ledger.
local NEARLY_DUE_SECONDS, BUSY_SECONDS, OUTAGE_SECONDS, SUSPECT_SECONDS = 1, 1, 1, 0.1
-- A workflow keeps its place in its key's line until it is woken there. This is only in case that never happens.
local IN_LINE_SECONDS = 86400

local EVENTS = { retry = "retried", defer = "deferred", free = "excused" }

---@class moonpost.ConsumerRole: moonpost.ClaimListener
---@field needs moonpost.ConsumerNeeds
---@field spec moonpost.ConsumerSpec
---@field generation moonpost.Generation
---@field claims moonpost.Claims
---@field gate moonpost.Gate
---@field handoff moonpost.Handoff
---@field intake moonpost.Intake
---@field keys? moonpost.Keys Once it has lines.
---@field waker? moonpost.Waker Once it has workflows.
---@field event_reader? moonpost.EventReader If it reads the events of another's `awaits`.
---@field share moonpost.Share Its share of the CPU.
---@field admitted integer Deliveries between their admission and the end of their lease.
---@field running integer Calls of its handler.
---@field beyond_first integer The messages of the lists that are running, less one for each list.
---@field aborted? boolean
---@field trial? moonpost.Trial During a canary.
---@field run_one fun(self: moonpost.ConsumerRole, delivery: moonpost.Delivery): moonpost.AttemptFailure? A trial replaces it.
---@field batches moonpost.Batches
---@field turns moonpost.Turns
---@field unnamed moonpost.Queue
---@field naming moonpost.Stage
---@field handling moonpost.Stage
local Consumer = {}
Consumer.__index = Consumer

-- Identify -----------------------------------------------------------------------------------------------------------

---@param deliveries moonpost.Delivery[]
function Consumer:identify(deliveries)
  local spec, line = self.spec, self.intake.line
  identify.read(deliveries, spec, self.generation.app.limits, self.needs)
  if spec.keyed then
    return self.keys:park(deliveries)
  elseif spec.events_of then
    return self.event_reader:park(deliveries)
  end
  for index = 1, #deliveries do
    local delivery = deliveries[index]
    if delivery.anonymous and delivery.redelivered and not spec.id then
      -- Without an id in the message itself, one that kills its worker would count as new each time.
      self:aside(self.send_retry, delivery, 0)
    else
      line:push(delivery)
    end
  end
  self:admit()
end

---Its key's line has it now. For a sender that uses check delivery, that counts as received.
---@param delivery moonpost.Delivery
---@param status string
function Consumer:parked(delivery, status)
  if status == "holding" then
    return self:aside(self.give_up, delivery) -- Its id has failed for good, and this may be a resend.
  elseif status == "known" then
    self.needs.events:emit("duplicate", delivery, true)
  else
    self.needs.events:emit("parked", delivery)
  end
  self:conclude(delivery)
end

---The ledger has an event, unless it has a defect. That, or a replay's record, is for the rest of the pipeline to settle.
---@param delivery moonpost.Delivery
function Consumer:kept(delivery)
  if delivery.defect or delivery.round then
    self.intake.line:push(delivery)
    return self:admit()
  end
  self.needs.events:emit("kept", delivery)
  self:conclude(delivery)
end

---@param deliveries moonpost.Delivery[] Taken from their keys' lines, or from their workflows' records.
function Consumer:woken(deliveries)
  self.intake:count_in(#deliveries)
  for _, delivery in ipairs(deliveries) do
    self.intake.line:push(delivery)
  end
  self:admit()
end

-- Admit --------------------------------------------------------------------------------------------------------------

---@return integer count How many of the line could have a slot now.
function Consumer:admissible()
  local intake = self.intake
  return intake.taking and self.turns.open and math.min(self.spec.slots - self.admitted, intake.line.size) or 0
end

---Called whenever the line may be able to move.
function Consumer:admit()
  local spec, intake = self.spec, self.intake
  if not intake.taking then
    intake:tidy()
  elseif spec.rate or spec.breaker then
    self.gate:ask()
  elseif self.turns.open and intake.line.size > 0 then
    -- While handlers are quick, more are claimed than can run, so that no slot waits for a round trip to Redis.
    local slots = spec.slots - self.admitted
    self:claim(intake:take(slots, intake:lead() - self.admitted))
  end
end

---Ends an admission.
---@package
---@param count integer
---@param alone? boolean
function Consumer:release(count, alone)
  self.admitted = self.admitted - count
  self.turns:leave(count, alone)
  self:admit()
end

-- Claim --------------------------------------------------------------------------------------------------------------

---@param deliveries moonpost.Delivery[]
function Consumer:claim(deliveries)
  if not deliveries[1] then
    return
  end
  self.admitted = self.admitted + #deliveries
  self.turns:enter(#deliveries)
  if not (self.spec.id or (self.spec.per_key and self.spec.per_key.rate)) then
    return self.claims:claim(deliveries, self:manner(deliveries[1]))
  end
  for _, delivery in ipairs(deliveries) do
    self.unnamed:push(delivery)
  end
  self.naming:wake()
end

---Lets the consumer's `id` function give the identity before the claim, and its key's rate limit have a last word. May wait.
---@param delivery moonpost.Delivery
function Consumer:name(delivery)
  local too_soon = delivery.taken and self.keys:pace(delivery)
  if too_soon then
    self:release(1, delivery.alone)
    self:send_retry(delivery, too_soon)
  elseif identify.name(self, delivery) then
    self.claims:claim({ delivery }, self:manner(delivery))
  else
    self:release(1, delivery.alone)
    self:later(delivery, OUTAGE_SECONDS)
  end
end

---@package
---@param delivery moonpost.Delivery
---@return moonpost.ClaimManner?
function Consumer:manner(delivery)
  return delivery.alone and "alone" or self.admitted > self.spec.concurrency and "ahead" or nil
end

---@param deliveries moonpost.Delivery[]
---@param findings table<integer, moonpost.ClaimFinding> There is none for a message that the ledger did not know.
function Consumer:claimed(deliveries, findings)
  local ready, unleased, alone = self.intake.ready, 0, deliveries[1].alone
  for index = 1, #deliveries do
    local delivery, finding = deliveries[index], findings[index]
    local history = finding and finding.history
    if finding and not history then
      unleased = unleased + 1
      self:aside(self.follow_verdict, delivery, finding)
    else
      if history or delivery.spent then
        delivery.history, delivery.spent = history, history and history.attempts
      end
      ready:push(delivery)
    end
  end
  self:release(unleased, alone and unleased > 0)
  self.handling:wake()
end

---What becomes of a delivery that must not run now. May wait.
---@package
---@param delivery moonpost.Delivery
---@param finding moonpost.ClaimFinding
function Consumer:follow_verdict(delivery, finding)
  local verdict, seconds = finding.verdict, finding.seconds or 0
  local doubt = verdict == "done" and Relay.doubt(delivery, self.generation.app)
  if doubt then
    self:later(delivery, doubt)
  elseif verdict == "done" then
    self.needs.events:emit("duplicate", delivery)
    delivery.follow_up = true
    self:succeed(delivery)
  elseif verdict == "waiting" then
    local workflow = delivery.taken and self.claims:state(delivery.digest).workflow
    if workflow and workflow.line then
      self.keys:put_back(delivery, IN_LINE_SECONDS)
    elseif not delivery.resumed then
      self.needs.events:emit("duplicate", delivery, true)
    end
    self:conclude(delivery)
  elseif verdict == "stale" and delivery.round then
    -- A copy from an earlier round: a replay has taken its place.
    self:conclude(delivery)
  elseif verdict == "stale" or verdict == "spent" or verdict == "crashed" then
    -- Its id has failed for good. If that is on record already, the failed role sees whether this is a resend.
    self:give_up(delivery, verdict == "crashed")
  elseif verdict == "busy" and self.intake:has_twin(delivery) then
    -- Another copy waits here for the same lease, and one is enough.
    self.needs.events:emit("duplicate", delivery, true)
    self:ack(delivery)
  elseif verdict == "busy" then
    -- The lease's holder may be dead, and this the only copy.
    delivery.waits = (delivery.waits or 0) + 1
    self:later(delivery, math.min(BUSY_SECONDS, 0.01 * 2 ^ delivery.waits))
  elseif verdict == "suspect" then
    -- It has outlived two workers. If it kills a third, no other message's lease must lapse with its own.
    delivery.alone = true
    self:later(delivery, 0)
  elseif seconds <= NEARLY_DUE_SECONDS then
    self:later(delivery, seconds) -- "early": its retry is not due.
  else
    self:send_retry(delivery, seconds, true)
  end
end

---Keeps a delivery here, unacked, and claims it again after a while.
---@package
---@param delivery moonpost.Delivery
---@param seconds number
function Consumer:later(delivery, seconds)
  self.gate:withdraw(delivery)
  self.intake:set_aside(delivery, seconds)
end

---@param delivery moonpost.Delivery One whose time aside is over.
function Consumer:come_back(delivery)
  if not delivery.alone then
    self.intake.line:push(delivery)
    return self:admit()
  end
  local has_turn = self.turns:run_alone(function()
    self:claim { delivery }
  end)
  if not has_turn then
    self:later(delivery, SUSPECT_SECONDS)
  end
end

-- Run ----------------------------------------------------------------------------------------------------------------

---@return any work The next delivery that is leased and can start, or a list of them for a batch handler.
function Consumer:next_to_run()
  local spec, ready = self.spec, self.intake.ready
  if self.running >= spec.concurrency or self.share.resting then
    return nil
  elseif spec.batch then
    return self.batches:take(ready, spec.batch)
  end
  return ready:pop()
end

---May wait.
---@param work any
function Consumer:run(work)
  self.running = self.running + 1
  if work[1] then
    local lists = self.trial or self.batches
    lists:run(work, function(delivery, failure)
      self:settle(delivery, failure)
    end)
  else
    self:settle(work, self:run_one(work))
  end
  self.running = self.running - 1
end

-- Settle -------------------------------------------------------------------------------------------------------------

---@package
---@param delivery moonpost.Delivery
---@param failure? moonpost.AttemptFailure
function Consumer:settle(delivery, failure)
  if failure then
    self:aside(self.fail, delivery, failure)
  else
    self.claims:commit(delivery)
  end
end

---The staged writes, the staged sends and the done mark or a wait's record are stored, unless another run was first.
---@param deliveries moonpost.Delivery[]
---@param outcomes table<integer, moonpost.CommitOutcome> There is none for a message that simply committed.
function Consumer:committed(deliveries, outcomes)
  local events, done, sends, hook_owed = self.needs.events, {}, {}, false
  if outcomes[1] and outcomes[1].too_large then
    local kind = deliveries[1].attempt.generation.on_trial and "free" or "final"
    return self:aside(self.fail, deliveries[1], { kind = kind, text = outcomes[1].too_large, trace = {} })
  end
  for index = 1, #deliveries do
    local delivery, outcome = deliveries[index], outcomes[index]
    local staged = delivery.staged
    if outcome and outcome.duplicate then
      delivery.follow_up, delivery.staged = true, staged and not staged.wait and staged or nil
      events:emit("duplicate", delivery)
    elseif not (outcome and outcome.overtaken) then
      hook_owed = hook_owed or outcome ~= nil or delivery.round ~= nil or (delivery.spent or 0) > 0
      if staged then
        delivery.owed = Relay.sort(staged, sends)
      end
      if not (staged and staged.wait) then
        done[#done + 1] = delivery
      end
      if outcome and outcome.refusal then
        events:emit("write_refused", delivery, outcome.refusal)
      end
    end
  end
  if sends[1] then
    events:emit("accepted", sends)
    self.needs.hand_on(sends)
  end
  if done[1] then
    events:emit("done", done)
  end
  if hook_owed then
    events:emit "hook_owed" -- The commit has turned any failure record of the message to `success`.
  end
  for index = 1, #deliveries do
    local delivery, outcome = deliveries[index], outcomes[index]
    if outcome and outcome.overtaken then
      delivery.staged = nil
      self:later(delivery, 0) -- The next claim says how far the other run has got.
    elseif delivery.staged and delivery.staged.wait then
      self:begin_waiting(delivery)
    else
      self:succeed(delivery)
    end
  end
  self:release(#deliveries, deliveries[1].alone)
end

---The ledger has the message now, or its key's line keeps it. For a sender that uses check delivery, it is received.
---@package
---@param delivery moonpost.Delivery
function Consumer:begin_waiting(delivery)
  local wait = delivery.staged.wait --[[@as moonpost.StagedWait]]
  self.needs.events:emit("waiting", delivery, wait.entry)
  if delivery.taken then
    self.keys:put_back(delivery, IN_LINE_SECONDS)
  end
  delivery.follow_up = nil
  self:succeed(delivery)
  self:review_workflows()
  self.waker:begin(delivery.digest, wait)
end

---A replay can have another identity than the record that it came from, since an `id` function may have been mended.
---@param delivery moonpost.Delivery
---@return string? ref Of a failure record that nothing else would resolve.
local function former_record(delivery)
  local ref = delivery.replay_of
  return ref ~= Failures.ref(delivery.consumer, delivery.digest) and ref or nil
end

---@package
---@param delivery moonpost.Delivery One that has committed.
function Consumer:succeed(delivery)
  local former, owed = delivery.replay_of and former_record(delivery), delivery.owed
  if owed then
    delivery.owed = nil
    return Relay.start(self.needs, owed, function()
      self:succeed(delivery)
    end)
  elseif not former then
    return self:conclude(delivery)
  end
  self.needs.loop:spawn(function()
    self.needs.failures:resolve(former)
    self:conclude(delivery)
  end)
end

---Ends an attempt that did not succeed. May wait.
---@package
---@param delivery moonpost.Delivery
---@param failure moonpost.AttemptFailure
function Consumer:fail(delivery, failure)
  local release = failure.release or self.generation.release
  local raised = failure.kind == "final" and Raised.write(failure.value, failure.trace, release) or nil
  local ours = self.claims:fail(delivery, failure.kind, failure.wait or 0, failure.text, raised)
  self:release(1, delivery.alone)
  delivery.alone, delivery.staged = failure.alone, nil
  if not ours then
    self:later(delivery, 0) -- The lease has passed to another, and the next claim says what came of that.
  elseif failure.kind == "final" then
    self.needs.events:emit("failed", delivery, failure)
    self:give_up(delivery)
  elseif failure.wait then
    self.needs.events:emit(EVENTS[failure.kind], delivery, failure)
    self:send_retry(delivery, failure.wait, failure.chosen)
  else
    self.needs.events:emit("excused", delivery, failure)
    self.intake:outlast_block(delivery)
    self:later(delivery, failure.alone and 0 or OUTAGE_SECONDS)
  end
end

---Has it come back after a while: through its key's line, the outbox or a wait queue. One that came from its workflow's
---record is still there. May wait.
---@package
---@param delivery moonpost.Delivery
---@param seconds number
---@param chosen? boolean By the handler, so that no wait queue has this delay.
function Consumer:send_retry(delivery, seconds, chosen)
  if delivery.resumed then
    self.needs.workflows:expect(delivery.consumer, delivery.digest, seconds)
  elseif delivery.taken then
    self.keys:put_back(delivery, seconds)
  elseif chosen or (seconds > 0 and self.spec.retry_in == "ledger") then
    self.handoff:park(delivery, seconds)
  else
    self.handoff:republish(delivery, seconds)
  end
  self:ack(delivery)
end

---Sends a notice to the failed queue, with the message and what the ledger knows of its attempts. May wait.
---@package
---@param delivery moonpost.Delivery
---@param crashed? boolean
function Consumer:give_up(delivery, crashed)
  local needs = self.needs
  local state = self.claims:state(delivery.digest)
  local last = state.errors[#state.errors]
  local reason = last and last.error or "its attempts are used up"
  if crashed then
    reason = ("its worker died or stalled %d times while handling it"):format(state.lapses)
    needs.events:emit("crashed", delivery, reason)
  end
  needs.report(Notice.of_delivery(delivery, self.spec.queue, state, reason))
  if state.wait then
    needs.workflows:let_go(delivery)
  end
  local former = delivery.replay_of and former_record(delivery)
  local superseded = former and needs.failures:get(former)
  if superseded and superseded.round == delivery.round and superseded.status ~= "success" then
    needs.failures:supersede(superseded)
  end
  if delivery.taken then
    self.keys:hold(delivery)
  end
  self:conclude(delivery)
end

---Returns a delivery that has not started, after a pause, a stop, or too long in hand. May wait.
---@param delivery moonpost.Delivery
---@param leased? boolean
function Consumer:hand_back(delivery, leased)
  if leased then
    self.claims:fail(delivery, "free", 0, "")
    self:release(1, delivery.alone)
  end
  if delivery.taken or delivery.resumed then
    return self:send_retry(delivery, 0)
  end
  self.intake.subscription:await_cancel()
  self.handoff:give_back(delivery, self.spec.in_order)
  self.intake.subscription:discount()
  self:ack(delivery)
end

-- Ack ----------------------------------------------------------------------------------------------------------------

---Acks a delivery that is done or has failed for good, after its receipt if the sender asked for one.
---@param delivery moonpost.Delivery
function Consumer:conclude(delivery)
  if delivery.receipt_to then
    self.handoff:send_receipt(delivery)
  else
    self:ack(delivery)
  end
end

---@param delivery moonpost.Delivery
function Consumer:ack(delivery)
  if delivery.probe then
    self.gate:withdraw(delivery)
  end
  if delivery.pin then
    self.needs.outbox:forget { delivery.pin } -- The broker has had its ack, and this record stood in for it.
  else
    delivery.channel:ack(delivery.tag)
  end
  self.intake:finish()
end

-- Shared by the stages -----------------------------------------------------------------------------------------------

---Takes a delivery out of its list, for a step that may wait, so that the others go on.
---@param step fun(self: moonpost.ConsumerRole, delivery: moonpost.Delivery, argument: any)
---@param delivery moonpost.Delivery
---@param argument? any
function Consumer:aside(step, delivery, argument)
  self.needs.loop:spawn(function()
    step(self, delivery, argument)
  end)
end

---Lines that an earlier version of the app has left are emptied too.
function Consumer:review_lines()
  if self.keys then
    self.keys:review()
  elseif self.spec.keyed or self.needs.lines.owners[self.spec.name] then
    self.keys = Keys.start(self)
  end
end

function Consumer:review_workflows()
  self.waker = self.waker or self.needs.workflows.consumers[self.spec.name] and Waker.start(self)
end

return Consumer
