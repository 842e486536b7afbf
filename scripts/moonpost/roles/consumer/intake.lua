-- One consumer's deliveries in this process: takes them from its queue, and starts as many as may run.

local Claims = require "moonpost.ledger.claims"
local Gate = require "moonpost.roles.consumer.gate"
local ReceiptSender = require "moonpost.roles.consumer.receipts"
local Stage = require "moonpost.async.stage"
local Subscription = require "moonpost.clients.amqp.subscription"
local consumer = require "moonpost.roles.consumer"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local guard = require "moonpost.app.guard"

local ONWARD = consumer.ONWARD

---@alias moonpost.Event "started"|"ended"|"step"|"step_ended"|"step_recorded"|"done"|"duplicate"|"retried"|"failed"|"excused"

---Lets the test kit follow each delivery, from the task that handles it. The detail is the attempt's number for
---"started", the name for a step's events, and the error for a failure.
---@alias moonpost.Observer fun(event: moonpost.Event, consumer: string, delivery: moonpost.Delivery, detail: any)

---@class moonpost.Intake
---@field worker moonpost.Worker
---@field spec moonpost.ConsumerSpec
---@field generation moonpost.Generation
---@field claims moonpost.Claims
---@field gate moonpost.Gate
---@field receipts moonpost.ReceiptSender
---@field tally moonpost.Tally
---@field running integer Deliveries that hold one of the `concurrency` slots.
---@field active integer Deliveries that are in one of the stages, which includes those that are being passed on.
---@field aborted? boolean
---@field package group moonpost.Consumers
---@field package subscription moonpost.Subscription
---@field package starting moonpost.Stage
---@field package line table<integer, moonpost.Delivery>
---@field package head integer
---@field package tail integer
---@field package attempts table<moonpost.Delivery, moonpost.Attempt>
---@field package taking boolean It is not paused, stopped or suspended.
---@field package paused boolean
---@field package suspension? moonpost.Timer
---@field package stopped? boolean
local Intake = {}
Intake.__index = Intake

---@param group moonpost.Consumers
---@param worker moonpost.Worker
---@param spec moonpost.ConsumerSpec
---@param paused boolean
---@return moonpost.Intake
function Intake.new(group, worker, spec, paused)
  local self = setmetatable({
    group = group,
    worker = worker,
    spec = spec,
    generation = worker.generation,
    receipts = ReceiptSender.new(worker, spec.name),
    tally = group:tally(spec.name),
    taking = not paused,
    paused = paused,
    running = 0,
    active = 0,
    line = {},
    head = 1,
    tail = 0,
    attempts = {},
  }, Intake)
  local function lane(stage)
    return Stage.new(worker.loop, function(delivery, first, second)
      local again = stage(self, delivery, first, second)
      if again ~= ONWARD then
        self:finish(delivery, again)
      end
    end)
  end
  self.gate, self.starting = Gate.new(self), lane(Intake.enter)
  local ending = lane(consumer.committed)
  self.claims = Claims.new(worker.ledger, spec, lane(consumer.claimed), function(delivery, first, refusal)
    -- Only these have something left to wait for, and so need a task.
    if delivery.receipt_to or delivery.replay_of or delivery.probe then
      return ending:push(delivery, first, refusal)
    end
    consumer.committed(self, delivery, first, refusal)
    self:finish(delivery)
  end)
  local function on_deliver(channel, tag, redelivered, exchange, routing_key, properties, body)
    -- With more than eight fields the table has room for all that the consumer adds, and is never rehashed.
    self:push {
      channel = channel,
      tag = tag,
      redelivered = redelivered,
      exchange = exchange,
      routing_key = routing_key,
      properties = properties,
      body = body,
      id = "",
      digest = "",
    }
  end
  self.subscription = Subscription.new(worker, spec.queue, spec.prefetch, on_deliver, not paused)
  return self
end

---@package
---@param delivery moonpost.Delivery
function Intake:push(delivery)
  local spec, tail = self.spec, self.tail
  if not self.taking then
    delivery.channel:nack(delivery.tag, true)
  elseif self.head > tail and self.running < spec.concurrency and not (spec.rate or spec.breaker) then
    self:admit(delivery)
  else
    self.line[tail + 1], self.tail = delivery, tail + 1
    self:pump()
  end
end

---@return integer count How many deliveries could start now.
function Intake:startable()
  local room, waiting = self.spec.concurrency - self.running, self.tail - self.head + 1
  return room < waiting and room or waiting
end

---@package
---@param delivery moonpost.Delivery
---@return number? again
function Intake:enter(delivery)
  local group = self.group
  if delivery.alone or group.solos > 0 then
    group:await_turn(delivery)
  end
  group.running, delivery.slot = group.running + 1, "running"
  if not delivery.channel.closed and self.taking then
    return consumer.claim(self, delivery)
  end
  delivery.channel:nack(delivery.tag, true)
end

---Gives a delivery a slot, and has it claimed.
---@package
---@param delivery moonpost.Delivery
---@return boolean admitted False if its channel has closed, so that the broker has it back.
function Intake:admit(delivery)
  local group = self.group
  if delivery.channel.closed then
    return false
  end
  self.running, self.active = self.running + 1, self.active + 1
  -- Only these can have something to wait for before the claim, and so need a task.
  if delivery.redelivered or delivery.alone or group.solos > 0 or self.spec.id then
    self.starting:push(delivery)
  else
    group.running, delivery.slot = group.running + 1, "running"
    consumer.claim(self, delivery)
  end
  return true
end

---@package
---@param delivery moonpost.Delivery
---@param again? number
function Intake:finish(delivery, again)
  self:release(delivery)
  if delivery.probe then
    self.gate:feed(delivery, "n")
  end
  self.active = self.active - 1
  if again then
    self.worker.loop:after(again, function()
      self:push(delivery)
    end)
  end
  if self.stopped and self.active == 0 then
    self.subscription:close()
  end
end

---@param count integer
---@param probe? boolean
function Intake:start(count, probe)
  local line = self.line
  while count > 0 and self.head <= self.tail do
    local delivery = line[self.head]
    line[self.head], self.head, delivery.probe = nil, self.head + 1, probe or nil
    if self:admit(delivery) then
      count = count - 1
    end
  end
  if self.head > self.tail then
    self.head, self.tail = 1, 0
  end
end

function Intake:pump()
  local count, spec = self:startable(), self.spec
  if count > 0 and (spec.rate or spec.breaker) then
    self.gate:open()
  elseif count > 0 then
    self:start(count)
  end
end

---Frees a delivery's slot. What is left to do for it runs none of the user's code.
---@param delivery moonpost.Delivery
function Intake:release(delivery)
  if delivery.slot then
    delivery.slot, self.running = nil, self.running - 1
    self.group:leave(delivery)
    if self.head <= self.tail then
      self:pump()
    end
  end
end

---Waits while the broker blocks publishers, since an attempt that needs them would only fail again.
---@param delivery moonpost.Delivery
function Intake:outlast_block(delivery)
  local link = self.worker.publisher.link
  while link.trouble and self.taking and not delivery.channel.closed do
    link.changed:wait(1, true)
  end
end

---@package
function Intake:review()
  local taking = not (self.paused or self.stopped or self.suspension)
  self.taking = taking
  self.subscription:want(taking, self.spec.prefetch)
  while not taking and self.head <= self.tail do
    local delivery = self.line[self.head]
    self.line[self.head], self.head = nil, self.head + 1
    delivery.channel:nack(delivery.tag, true)
  end
  self:pump()
end

---Takes up a new generation. Attempts that are running end on their own.
---@param spec moonpost.ConsumerSpec
function Intake:apply(spec)
  self.spec, self.claims.spec, self.generation = spec, spec, self.worker.generation
  if self.suspension and not spec.breaker then
    self.suspension = self.suspension:cancel()
  end
  self.gate:review()
  self:review()
end

---@param paused boolean
---@return boolean changed
function Intake:pause(paused)
  local changed = self.paused ~= paused
  self.paused = paused
  if changed then
    self:review()
  end
  return changed
end

---Takes no deliveries for a while.
---@param seconds number
function Intake:suspend(seconds)
  if not self.suspension then
    self.suspension = self.worker.loop:after(seconds, function()
      self.suspension = nil
      self:review()
    end)
    self:review()
  end
end

---@return "paused"|"breaker"|"rate"|nil
function Intake:waiting()
  return self.paused and "paused" or self.gate.waiting
end

---@return boolean
---@return moonpost.Error?
function Intake:ready()
  return self.subscription:ready()
end

function Intake:stop()
  self.stopped = true
  self:review()
  if self.active == 0 then
    self.subscription:close()
  end
end

function Intake:abort()
  self.aborted = true
  local attempts = {}
  for _, attempt in pairs(self.attempts) do
    attempts[#attempts + 1] = attempt
  end
  table.sort(attempts, function(a, b)
    return a.delivery.digest < b.delivery.digest
  end)
  for _, attempt in ipairs(attempts) do
    guard.stop(attempt, errors.new("interrupted", "the worker is stopping"))
  end
end

---@param level "debug"|"info"|"warn"|"error"
---@param message string
---@param delivery moonpost.Delivery
---@param fields? table
function Intake:log(level, message, delivery, fields)
  fields = fields or {}
  fields.id, fields.consumer = delivery.name or delivery.id, self.spec.name
  self.worker.log:write(level, message, fields)
end

---@param event string
---@param delivery moonpost.Delivery
---@param detail? string
function Intake:trace(event, delivery, detail)
  if self.spec.trace then
    local worker = self.worker
    worker.timeline:add(
      delivery.name or delivery.id,
      { event = event, consumer = self.spec.name, detail = detail, worker = worker.id }
    )
  end
end

---@param event moonpost.Event
---@param delivery moonpost.Delivery
---@param detail? any
function Intake:tell(event, delivery, detail)
  local observer = self.worker.observer
  if observer then
    observer(event, self.spec.name, delivery, detail)
  end
end

---@param delivery moonpost.Delivery
---@param attempt moonpost.Attempt
function Intake:started(delivery, attempt)
  if self.worker.observer then
    self:tell("started", delivery, attempt.number)
  end
  self.attempts[delivery] = attempt
  if self.spec.trace then
    self:trace("started", delivery, "attempt " .. attempt.number)
  end
end

---@param delivery moonpost.Delivery
---@param seconds number
function Intake:ended(delivery, seconds)
  self.attempts[delivery] = nil
  self.tally:time(seconds)
  if self.worker.observer then
    self:tell("ended", delivery)
  end
end

local WORDS = { retried = "attempt failed: ", failed = "failed for good: ", excused = "attempt not counted: " }

---@param outcome "done"|"duplicate"|"retried"|"failed"|"excused"
---@param delivery moonpost.Delivery
---@param failure? moonpost.AttemptFailure
function Intake:count(outcome, delivery, failure)
  local outcomes, worker = self.tally.outcomes, self.worker
  outcomes[outcome] = outcomes[outcome] + 1
  if self.spec.trace or worker.observer then
    self:trace(outcome, delivery, failure and failure.text)
    self:tell(outcome, delivery, failure and failure.text)
  end
  if failure then
    self:log(outcome == "failed" and "error" or "warn", WORDS[outcome] .. failure.text, delivery, {
      attempt = (delivery.spent or 0) + 1,
      retry_in = outcome == "retried" and duration.format(failure.wait) or nil,
      stack = failure.trace[2] and table.concat(failure.trace, " < "),
    })
  elseif worker.log.verbose then
    self:log(
      "debug",
      outcome == "done" and "done" or "dropped as a duplicate",
      delivery,
      { attempt = delivery.token and (delivery.spent or 0) + 1 }
    )
  end
end

return Intake
