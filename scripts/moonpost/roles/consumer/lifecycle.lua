-- One consumer from its start to its close: puts its parts together, and takes them through reloads.

local Batches = require "moonpost.roles.consumer.batches"
local Claims = require "moonpost.ledger.claims"
local Consumer = require "moonpost.roles.consumer"
local EventReader = require "moonpost.roles.consumer.event_reader"
local Gate = require "moonpost.roles.consumer.gate"
local Handoff = require "moonpost.roles.consumer.handoff"
local Intake = require "moonpost.roles.consumer.intake"
local Queue = require "moonpost.async.queue"
local Stage = require "moonpost.async.stage"
local attempts = require "moonpost.roles.consumer.attempts"

local lifecycle = {}

---@param needs moonpost.ConsumerNeeds
---@param turns moonpost.Turns
---@param generation moonpost.Generation
---@param spec moonpost.ConsumerSpec
---@return moonpost.ConsumerRole
function lifecycle.start(needs, turns, generation, spec)
  local self = { needs = needs, turns = turns, generation = generation, spec = spec, admitted = 0, running = 0 }
  self.run_one, self.beyond_first = attempts.run, 0
  setmetatable(self, Consumer)
  local function bound(method)
    return function(...)
      return method(self, ...)
    end
  end
  self.unnamed, self.handling = Queue.new(), Stage.new(needs.loop, self, self.next_to_run, self.run)
  self.naming = Stage.new(needs.loop, self, function()
    return self.unnamed:pop()
  end, self.name)
  local function wake()
    self.handling:wake()
  end
  self.share, self.batches = needs.shares:new_share(wake), Batches.new(self, wake)
  self.claims, self.gate = Claims.new(needs.ledger, needs.claim_batches, spec, self), Gate.new(self)
  self.handoff = Handoff.new(needs, spec, generation.app.name, bound(self.ack))
  self.intake = Intake.new(needs, spec, self.share, needs.is_paused(spec.name), {
    arrive = bound(self.identify),
    come_back = bound(self.come_back),
    hand_back = function(delivery, leased)
      self:aside(self.hand_back, delivery, leased)
    end,
  })
  self.event_reader = spec.events_of and EventReader.start(self)
  self:review_lines()
  self:review_workflows()
  return self
end

---Takes up a reloaded app. Attempts that are running end on their own generation.
---@param consumer moonpost.ConsumerRole
---@param generation moonpost.Generation
---@param spec moonpost.ConsumerSpec
function lifecycle.apply(consumer, generation, spec)
  consumer.generation, consumer.spec = generation, spec
  consumer.claims:apply(spec)
  consumer.intake:apply(spec)
  consumer.gate:review()
  consumer:review_lines()
  consumer.handling:wake()
  consumer:admit()
end

---@param consumer moonpost.ConsumerRole
---@return boolean
function lifecycle.idle(consumer)
  local keys, waker = consumer.keys, consumer.waker
  return consumer.intake:idle() and (not keys or keys:idle()) and (not waker or waker:idle())
end

---Once it is stopped and idle. May wait.
---@param consumer moonpost.ConsumerRole
function lifecycle.close(consumer)
  consumer.intake:close()
  for _, name in ipairs { "keys", "waker", "event_reader" } do
    if consumer[name] then
      consumer[name]:close()
    end
  end
end

return lifecycle
