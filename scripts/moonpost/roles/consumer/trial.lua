-- A consumer during a canary: a share of its attempts run the new handler, and the attempts of both sides are counted.
--
-- Only the run differs. The message was identified, admitted and claimed by the old app's rules. If the new handler
-- fails, the old one runs at once, in the same slot and under the same lease. So the ledger never hears of that
-- failure, and no other message of the key can come between the two runs. Only under a rate limit, which counts each
-- run, is the message admitted and claimed anew, while it stays in hand.

local Batches = require "moonpost.roles.consumer.batches"
local attempts = require "moonpost.roles.consumer.attempts"

---A list of a batch handler is one attempt, since its messages mostly fail together.
---@class moonpost.SideCounts
---@field attempts integer
---@field failures integer
---@field seconds number

---@class moonpost.Sides
---@field old moonpost.SideCounts
---@field new moonpost.SideCounts

---@class moonpost.Delivery
---@field spared? boolean A canary has failed it, so its next run is the old code's.

---@class moonpost.TrialTerms
---@field generation moonpost.Generation
---@field chosen fun(wanted: boolean?): boolean Whether the next attempt is the new code's.
---@field counts table<string, moonpost.Sides> By consumer. The trials fill it.

---@class moonpost.Trial
---@field package consumer moonpost.ConsumerRole
---@field package renewed moonpost.ConsumerRole The same consumer, as the new code's attempts see it.
---@field package batches table<"old"|"new", moonpost.Batches>
---@field package chosen fun(wanted: boolean?): boolean
---@field package counts moonpost.Sides
local Trial = {}
Trial.__index = Trial

---@param consumer moonpost.ConsumerRole
---@param terms moonpost.TrialTerms
---@return moonpost.Trial
function Trial.new(consumer, terms)
  local name = consumer.spec.name
  local new = terms.generation.app.consumers[name]
  -- The new code's failures must not open the breaker, which would stop the old code too.
  local spec = { handler = new.handler, timeout = new.timeout, key = new.key or false, breaker = false }
  local renewed = { generation = terms.generation, spec = setmetatable(spec, { __index = consumer.spec }) }
  setmetatable(renewed, { __index = consumer, __newindex = consumer })
  local counts = {}
  for _, side in ipairs { "old", "new" } do
    counts[side] = { attempts = 0, failures = 0, seconds = 0 }
  end
  terms.counts[name] = counts
  local batches = { old = Batches.new(consumer), new = Batches.new(renewed) }
  local self = { consumer = consumer, renewed = renewed, batches = batches, chosen = terms.chosen, counts = counts }
  return setmetatable(self, Trial)
end

---@param failure? moonpost.AttemptFailure
---@return boolean own Whether the code is at fault, and not an outage or a stop.
local function is_own(failure)
  return failure ~= nil and (failure.kind == "retry" or failure.kind == "final" or failure.alone == true)
end

---@package
---@param side "old"|"new"
---@param began number
---@param failed boolean
function Trial:count(side, began, failed)
  local counts = self.counts[side]
  counts.attempts, counts.failures = counts.attempts + 1, counts.failures + (failed and 1 or 0)
  counts.seconds = counts.seconds + self.consumer.needs.loop.now() - began
end

---Takes back a failure of the new code, unless a once step may have happened, which the old code would repeat.
---@package
---@param delivery moonpost.Delivery
---@param failure any What the attempt, or its list, has failed with.
---@return moonpost.AttemptFailure? failure What the attempt ends with. Without one, the old code is to run now.
function Trial:excuse(delivery, failure)
  local steps, spec = delivery.attempt.steps, self.consumer.spec
  if steps and steps.doubt then
    return failure
  end
  local text = ("release %s failed, so the old code runs it: %s"):format(self.renewed.generation.release, failure.text)
  local excuse = { kind = "free", text = text, trace = failure.trace }
  if spec.rate or (spec.per_key and spec.per_key.rate) then
    delivery.spared = true
    return excuse
  end
  self.consumer.needs.events:emit("excused", delivery, excuse)
end

---A breaker's probe and a suspect say little about the code.
---@param delivery moonpost.Delivery
---@return boolean
local function takes_part(delivery)
  return not (delivery.probe or delivery.alone or delivery.spared)
end

---Only the new code may know a wait that a canary has begun.
---@param delivery moonpost.Delivery
---@return boolean?
local function parked_by_canary(delivery)
  local wait = delivery.history and delivery.history.wait
  return wait and wait.tried
end

---In place of `attempts.run`.
---@param consumer moonpost.ConsumerRole
---@param delivery moonpost.Delivery
---@return moonpost.AttemptFailure?
function Trial.run_one(consumer, delivery)
  local self, earlier = consumer.trial, delivery.attempt
  ---@cast self moonpost.Trial
  local own_wait = not delivery.spared and parked_by_canary(delivery)
  if not (own_wait or takes_part(delivery)) then
    return attempts.run(consumer, delivery)
  end
  consumer.gate:withdraw(delivery) -- The new code's outcome does not reach the breaker, so it cannot be its probe.
  local new, began = self.chosen(own_wait), consumer.needs.loop.now()
  local failure = attempts.run(new and self.renewed or consumer, delivery)
  local own = is_own(failure)
  if delivery.attempt == earlier or (failure and failure.kind == "free" and not own) then
    return failure -- The handler has not run, or has met an outage.
  end
  self:count(new and "new" or "old", began, own)
  if new and own then
    return self:excuse(delivery, failure) or attempts.run(consumer, delivery)
  end
  return failure
end

---In place of `Batches:run`. A list that fails on the new code is not split there, but goes to the old code whole.
---@param deliveries moonpost.Delivery[]
---@param settle moonpost.Settle
function Trial:run(deliveries, settle)
  local old, began = self.batches.old, self.consumer.needs.loop.now()
  local side, earlier, left, judged, failed = self.chosen() and "new" or "old", {}, {}, false, false
  for _, delivery in ipairs(deliveries) do
    if not takes_part(delivery) then
      return old:run(deliveries, settle)
    end
    earlier[delivery] = delivery.attempt
  end
  local function pass_on(delivery, failure)
    failure = self:excuse(delivery, failure)
    left[delivery] = not failure
    if failure then
      settle(delivery, failure)
    end
  end
  local again, explained, fault = self.batches[side]:try(deliveries, function(delivery, failure)
    local ran = delivery.attempt ~= earlier[delivery]
    local own = ran and is_own(failure)
    judged, failed = judged or own or (ran and not (failure and failure.kind == "free")), failed or own
    if own and side == "new" then
      pass_on(delivery, failure)
    else
      settle(delivery, failure)
    end
  end)
  if judged or again[1] then
    self:count(side, began, failed or (again[1] ~= nil and not explained))
  end
  if side == "old" then
    return old:split(again, explained, settle)
  end
  for _, delivery in ipairs(again) do
    pass_on(delivery, fault)
  end
  local rest = {}
  for _, delivery in ipairs(deliveries) do
    rest[#rest + 1] = left[delivery] and delivery or nil
  end
  old:run(rest, settle)
end

return Trial
