-- All the consumers of a process: follows the app through reloads and pauses.

local Trial = require "moonpost.roles.consumer.trial"
local Turns = require "moonpost.roles.consumer.turns"
local attempts = require "moonpost.roles.consumer.attempts"
local lifecycle = require "moonpost.roles.consumer.lifecycle"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local LEAVING_SECONDS = 0.05

---@class moonpost.ConsumerNeeds
---@field loop moonpost.Loop
---@field log moonpost.Log
---@field events moonpost.Events
---@field origin moonpost.Origin
---@field shares moonpost.Shares
---@field ledger moonpost.Ledger
---@field claim_batches moonpost.ClaimBatches
---@field control moonpost.Control
---@field lines moonpost.Lines
---@field workflows moonpost.Workflows
---@field old_worker fun(consumer: string, feature: string): moonpost.Error? Refuses what a worker of 0.1.0 would undo.
---@field amqp moonpost.Amqp
---@field depth fun(queue: string): moonpost.Depth?
---@field failures moonpost.Failures
---@field outbox moonpost.Outbox
---@field publisher moonpost.Publisher
---@field subscribe moonpost.Subscribe
---@field wait_queue_for moonpost.WaitQueueFor
---@field hand_on fun(envelopes: moonpost.Envelope[]) The producer's, as are the next five.
---@field publish fun(envelopes: moonpost.Envelope[], home: moonpost.Home)
---@field park fun(envelope: moonpost.Envelope)
---@field report fun(notice: moonpost.Notice)
---@field prepare_intent fun(envelope: moonpost.Envelope): moonpost.Error?
---@field await_follow_up fun(consumer: string, digest: string, sends: moonpost.Envelope[]?)
---@field database fun(name: string?): moonpost.SqlPool
---@field is_paused fun(consumer: string): boolean
---@field announce fun() Has the worker's report sent soon.

---@class moonpost.ConsumerReport
---@field running integer Messages, so a batch counts for all of its own.
---@field from_lines? integer Those in hand that still have their place in a line.
---@field from_records? integer Those in hand that were taken from a workflow's record.
---@field held? integer Deliveries in hand, running or not. A worker of 0.1.0 does not say.
---@field waiting? "paused"|"breaker"|"rate"
---@field standing_by? boolean It is ordered, and this worker is not its queue's reader.
---@field full? boolean It reads no more of its queue, since it has reached `max_parked`.

---@class moonpost.Consumers: moonpost.Part
---@field package needs moonpost.ConsumerNeeds
---@field package by_name table<string, moonpost.ConsumerRole>
---@field package leaving moonpost.ConsumerRole[] Those that are stopped, until their last message is settled.
---@field package turns moonpost.Turns
local Consumers = {}
Consumers.__index = Consumers

---@param needs moonpost.ConsumerNeeds
---@return moonpost.Consumers
function Consumers.start(needs)
  local self = setmetatable({ needs = needs, by_name = {}, leaving = {} }, Consumers)
  self.turns = Turns.new(needs.loop, function()
    for _, consumer in ipairs(self:all()) do
      consumer:admit()
    end
  end)
  return self
end

---@package
---@return moonpost.ConsumerRole[]
function Consumers:all()
  local all = {}
  for index, name in ipairs(text.keys(self.by_name)) do
    all[index] = self.by_name[name]
  end
  return table.move(self.leaving, 1, #self.leaving, #all + 1, all)
end

---@package
---@param name string
function Consumers:remove(name)
  local consumer = self.by_name[name]
  self.by_name[name], self.leaving[#self.leaving + 1] = nil, consumer
  consumer.intake:stop()
  self.needs.loop:spawn(function()
    while not lifecycle.idle(consumer) do
      task.wait({}, LEAVING_SECONDS, true)
    end
    lifecycle.close(consumer)
    for index, other in ipairs(self.leaving) do
      if other == consumer then
        table.remove(self.leaving, index)
      end
    end
  end)
end

---@param new moonpost.ConsumerSpec
---@param old moonpost.ConsumerSpec
---@return boolean alike If not, the old one finishes what it has in hand, and the new one starts afresh.
local function reads_alike(new, old)
  return new.queue == old.queue and new.keyed == old.keyed and new.sole_reader == old.sole_reader
end

---@param app moonpost.AppSpec
---@param generation moonpost.Generation
function Consumers:apply(app, generation)
  for _, name in ipairs(text.keys(self.by_name)) do
    local spec = app.consumers[name]
    if not (spec and reads_alike(spec, self.by_name[name].spec)) then
      self:remove(name)
    end
  end
  for _, name in ipairs(text.keys(app.consumers)) do
    local spec = app.consumers[name]
    if self.by_name[name] then
      lifecycle.apply(self.by_name[name], generation, spec)
    else
      self.by_name[name] = lifecycle.start(self.needs, self.turns, generation, spec)
    end
  end
end

---Begins or ends a canary. A consumer that only one of the two apps has takes no part, nor does a reader of events.
---@param terms? moonpost.TrialTerms
function Consumers:try(terms)
  for name, consumer in pairs(self.by_name) do
    local new = terms and terms.generation.app.consumers[name]
    consumer.trial = terms and new and not new.events_of and Trial.new(consumer, terms) or nil
    consumer.run_one = consumer.trial and Trial.run_one or attempts.run
  end
end

---Follows what the heartbeat has brought: what operators have paused, and who has lines or workflows.
function Consumers:review()
  for _, consumer in ipairs(self:all()) do
    local changed = consumer.intake:pause(self.needs.is_paused(consumer.spec.name))
    if changed then
      self.needs.announce()
    end
    if changed or not consumer.keys then
      consumer:review_lines()
    end
    consumer:review_workflows()
  end
end

---@return table<string, moonpost.ConsumerReport>
function Consumers:report()
  local report = {}
  for name, consumer in pairs(self.by_name) do
    local waiting = consumer.intake.paused and "paused" or consumer.gate.waiting
    report[name] = { held = consumer.intake.held, waiting = waiting, full = consumer.intake.full }
    report[name].running = consumer.running + consumer.beyond_first
    report[name].from_lines = consumer.keys and consumer.keys:in_hand() or nil
    report[name].from_records = consumer.waker and consumer.waker.count or nil
    report[name].standing_by = consumer.intake.subscription.standing_by or nil
  end
  return report
end

---@return boolean
---@return moonpost.Error?
function Consumers:ready()
  for _, consumer in ipairs(self:all()) do
    local ready, obstacle = consumer.intake.subscription:ready()
    if not ready then
      return false, obstacle
    end
  end
  return true
end

function Consumers:stop()
  for _, consumer in ipairs(self:all()) do
    consumer.intake:stop()
  end
end

---@return boolean
function Consumers:idle()
  for _, consumer in ipairs(self:all()) do
    if not lifecycle.idle(consumer) then
      return false
    end
  end
  return true
end

function Consumers:abort()
  for _, consumer in ipairs(self:all()) do
    attempts.abort(consumer)
  end
end

return Consumers
