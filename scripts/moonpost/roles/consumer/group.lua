-- All the consumers of a process: follows the app through reloads and pauses.

local Consumer = require "moonpost.roles.consumer"
local Turns = require "moonpost.roles.consumer.turns"
local attempts = require "moonpost.roles.consumer.attempts"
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
---@field failures moonpost.Failures
---@field outbox moonpost.Outbox
---@field publisher moonpost.Publisher
---@field subscribe moonpost.Subscribe
---@field wait_queue_for moonpost.WaitQueueFor
---@field hand_on fun(envelopes: moonpost.Envelope[]) The producer's, as are the next two.
---@field park fun(envelope: moonpost.Envelope)
---@field report fun(notice: moonpost.Notice)
---@field is_paused fun(consumer: string): boolean
---@field announce fun() Has the worker's report sent soon.

---@class moonpost.ConsumerReport
---@field running integer
---@field held? integer Deliveries in hand, running or not. A worker of 0.1.0 does not say.
---@field waiting? "paused"|"breaker"|"rate"

---@class moonpost.Consumers: moonpost.Part
---@field package needs moonpost.ConsumerNeeds
---@field package by_name table<string, moonpost.Consumer>
---@field package leaving moonpost.Consumer[] Those that are stopped, until their last message is settled.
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
---@return moonpost.Consumer[]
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
    while not consumer.intake:idle() do
      task.wait({}, LEAVING_SECONDS, true)
    end
    consumer.intake.subscription:close()
    for index, other in ipairs(self.leaving) do
      if other == consumer then
        table.remove(self.leaving, index)
      end
    end
  end)
end

---@param app moonpost.AppSpec
---@param generation moonpost.Generation
function Consumers:apply(app, generation)
  for _, name in ipairs(text.keys(self.by_name)) do
    local spec = app.consumers[name]
    if not (spec and spec.queue == self.by_name[name].spec.queue) then
      self:remove(name)
    end
  end
  for _, name in ipairs(text.keys(app.consumers)) do
    local spec = app.consumers[name]
    if self.by_name[name] then
      self.by_name[name]:apply(generation, spec)
    else
      self.by_name[name] = Consumer.new(self.needs, self.turns, generation, spec, self.needs.is_paused(name))
    end
  end
end

---Follows what operators have paused.
function Consumers:review_pauses()
  for _, consumer in ipairs(self:all()) do
    if consumer.intake:pause(self.needs.is_paused(consumer.spec.name)) then
      self.needs.announce()
    end
  end
end

---@return table<string, moonpost.ConsumerReport>
function Consumers:report()
  local report = {}
  for name, consumer in pairs(self.by_name) do
    local waiting = consumer.intake.paused and "paused" or consumer.gate.waiting
    report[name] = { running = consumer.running, held = consumer.intake.held, waiting = waiting }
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
    if not consumer.intake:idle() then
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
