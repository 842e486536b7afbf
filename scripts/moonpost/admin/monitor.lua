-- Watches the app for the HTTP side: one overview at a time for all who ask, a sample of each for the charts, and
-- loop lag.

local Condition = require "moonpost.async.condition"
local alarm = require "moonpost.operations.alarm"
local history = require "moonpost.ledger.history"
local overview = require "moonpost.operations.status"
local task = require "moonpost.async.task"

local REDIS_SECONDS, BROKER_SECONDS = 1.5, 3
local SAMPLE_SECONDS, TICK_SECONDS, LAG_SECONDS = 10, 0.1, 30
local PROBE_SECONDS = 5

---@class moonpost.Monitor
---@field package worker moonpost.Worker
---@field package sampled_at number
---@field package probe_at? number
---@field package reading? moonpost.Condition
---@field package lags number[] The worst of this stretch of time, and of the one before.
---@field package stopped moonpost.Condition
local Monitor = {}
Monitor.__index = Monitor

---@param worker moonpost.Worker
---@return moonpost.Monitor
function Monitor.start(worker)
  local self = setmetatable({ worker = worker, sampled_at = 0, lags = { 0, 0 }, stopped = Condition.new() }, Monitor)
  worker.loop:spawn(self.measure_lag, self)
  worker.loop:spawn(function()
    while not worker.stopping do
      if worker.started then
        pcall(self.read, self) -- Whoever asks next is told of a fault.
      end
      self.stopped:wait(worker.started and SAMPLE_SECONDS or TICK_SECONDS)
    end
  end)
  return self
end

---@package
function Monitor:measure_lag()
  local now = self.worker.loop.now
  local since = now()
  while not self.worker.stopping do
    local due = now() + TICK_SECONDS
    task.sleep(TICK_SECONDS)
    if now() - since > LAG_SECONDS then
      self.lags, since = { 0, self.lags[1] }, now()
    end
    self.lags[1] = math.max(self.lags[1], now() - due)
  end
end

---@return number seconds The latest that a timer has fired in the last 30 to 60 seconds.
function Monitor:lag()
  return math.max(self.lags[1], self.lags[2])
end

---@package
---@param seen moonpost.Overview
---@return table seen With its time, and the worker that read it.
function Monitor:note(seen)
  local worker, now = self.worker, seen.servers.redis.time
  local sample = { at = now, sent = seen.sent, outbox = seen.outbox and seen.outbox.records }
  for _, name in ipairs { "done", "retried", "failed", "ready", "retrying" } do
    local sum = seen.consumers[1] and 0 ---@type integer?
    for _, consumer in ipairs(seen.consumers) do
      sum = sum and consumer[name] and sum + consumer[name]
    end
    sample[name] = sum
  end
  if now and math.abs(now - self.sampled_at) >= history.CLOSEST_SECONDS then
    self.sampled_at = now
    worker.loop:spawn(function()
      history.add(worker.ledger, sample, worker.loop.now() + REDIS_SECONDS)
    end)
  end
  local noted = seen --[[@as table]]
  noted.at, noted.served_by = worker.host.time(), worker.id
  return noted
end

---Answers within a few seconds, even if a server has fallen silent.
---@return moonpost.Overview
function Monitor:read()
  local worker = self.worker
  if not self.reading then
    self.reading = Condition.new()
    worker.loop:spawn(function(reading)
      local outcome = table.pack(pcall(overview.read, worker, REDIS_SECONDS))
      self.reading = nil
      reading:notify_all(outcome)
    end, self.reading)
  end
  local outcome = self.reading:wait(BROKER_SECONDS)
    or { true, overview.read(worker, REDIS_SECONDS, "RabbitMQ did not answer in time") }
  return self:note(outcome[1] and outcome[2] or error(outcome[2], 0))
end

---Only while someone is looking, since the broker counts each probe among its unroutable messages.
function Monitor:look_for_alarm()
  local loop = self.worker.loop
  if self.worker.started and loop.now() >= (self.probe_at or -math.huge) then
    self.probe_at = math.huge
    loop:spawn(function()
      alarm.look(self.worker)
      self.probe_at = loop.now() + PROBE_SECONDS
    end)
  end
end

function Monitor:stop()
  self.stopped:notify_all()
end

return Monitor
