-- All the consumers of a process: follows the app through reloads and pauses, and lets a suspect message run alone.

local Condition = require "moonpost.async.condition"
local Intake = require "moonpost.roles.consumer.intake"
local Tally = require "moonpost.roles.consumer.tally"
local text = require "moonpost.text"

---@class moonpost.Consumers: moonpost.Part
---@field intakes table<string, moonpost.Intake>
---@field tallies table<string, moonpost.Tally>
---@field running integer Deliveries between their claim and the end of their lease, in all consumers.
---@field solos integer Suspects that run or wait to.
---@field package worker moonpost.Worker
---@field package leaving moonpost.Intake[] Those that a reload has removed, until their last message is settled.
---@field package turns moonpost.Condition
local Consumers = {}
Consumers.__index = Consumers

---@param worker moonpost.Worker
---@return moonpost.Consumers
function Consumers.start(worker)
  return setmetatable(
    { worker = worker, intakes = {}, tallies = {}, leaving = {}, running = 0, solos = 0, turns = Condition.new() },
    Consumers
  )
end

---@param name string
---@return moonpost.Tally
function Consumers:tally(name)
  self.tallies[name] = self.tallies[name] or Tally.new()
  return self.tallies[name]
end

---A suspect waits until nothing else runs, and everything else waits for it. If it then kills the worker, no other
---message's lease lapses with its own.
---@param delivery moonpost.Delivery
function Consumers:await_turn(delivery)
  if delivery.alone then
    self.solos = self.solos + 1
  end
  while (delivery.alone and self.running or self.solos) > 0 do
    self.turns:wait()
  end
end

---@param delivery moonpost.Delivery
function Consumers:leave(delivery)
  self.running = self.running - 1
  if self.solos > 0 and self.running == 0 then
    self.solos = self.solos - (delivery.alone and 1 or 0)
    self.turns:notify_all()
  end
end

---@package
---@return moonpost.Intake[]
function Consumers:all()
  local all, leaving = {}, {}
  for _, intake in ipairs(self.leaving) do
    leaving[#leaving + 1] = intake.active > 0 and intake or nil
  end
  self.leaving = leaving
  for index, name in ipairs(text.keys(self.intakes)) do
    all[index] = self.intakes[name]
  end
  return table.move(leaving, 1, #leaving, #all + 1, all)
end

---@param app moonpost.AppSpec
function Consumers:apply(app)
  local presence = self.worker.presence
  for _, intake in ipairs(self:all()) do
    local name = intake.spec.name
    local spec = app.consumers[name]
    if self.intakes[name] == intake and not (spec and spec.queue == intake.spec.queue) then
      intake:stop()
      self.intakes[name], self.leaving[#self.leaving + 1] = nil, intake
    end
  end
  for _, name in ipairs(text.keys(app.consumers)) do
    if self.intakes[name] then
      self.intakes[name]:apply(app.consumers[name])
    else
      -- Until Redis has said what is paused, every consumer is.
      self.intakes[name] =
        Intake.new(self, self.worker, app.consumers[name], presence.paused[name] or not presence.heard)
    end
  end
end

---@param paused table<string, true>
function Consumers:pause(paused)
  for _, intake in ipairs(self:all()) do
    if intake:pause(paused[intake.spec.name] == true) then
      self.worker.presence:refresh()
    end
  end
end

---@return table<string, { running: integer, waiting: string? }>
function Consumers:report()
  local report = {}
  for name, intake in pairs(self.intakes) do
    report[name] = { running = intake.running, waiting = self.worker.presence.heard and intake:waiting() or nil }
  end
  return report
end

---@return boolean
---@return moonpost.Error?
function Consumers:ready()
  for _, intake in ipairs(self:all()) do
    local ready, obstacle = intake:ready()
    if not ready then
      return false, obstacle
    end
  end
  return true
end

function Consumers:stop()
  for _, intake in ipairs(self:all()) do
    intake:stop()
  end
end

---@return boolean
function Consumers:idle()
  for _, intake in ipairs(self:all()) do
    if intake.active > 0 then
      return false
    end
  end
  return true
end

function Consumers:abort()
  for _, intake in ipairs(self:all()) do
    intake:abort()
  end
end

return Consumers
