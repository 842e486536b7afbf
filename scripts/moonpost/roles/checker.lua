-- The callback checker: stores consumers' receipts, and when a check falls due without all of them, schedules the
-- next check and asks a producer to send the message again.

local Check = require "moonpost.message.check"
local Condition = require "moonpost.async.condition"
local OwnQueue = require "moonpost.worker.own_queue"
local Receipt = require "moonpost.message.receipt"
local Receipts = require "moonpost.ledger.receipts"
local identity = require "moonpost.message.identity"
local task = require "moonpost.async.task"

local SETTLE_SECONDS, RETRY_SECONDS = 0.1, 1

---@class moonpost.Checker: moonpost.Part
---@field package worker moonpost.Worker
---@field package store moonpost.Receipts
---@field package receipts? moonpost.OwnQueue
---@field package checks? moonpost.OwnQueue
---@field package next_round? moonpost.Condition
---@field package catching_up? boolean
local Checker = {}
Checker.__index = Checker

---@package
---@param body string
---@return string? defect
function Checker:take_receipts(body)
  local receipts, consumer = Receipt.read(body)
  if not receipts then
    return consumer
  end
  local digests = {}
  for index, receipt in ipairs(receipts) do
    digests[index] = identity.of(receipt.route, receipt.id)
  end
  self.worker.events:emit("receipts", receipts, consumer)
  self.store:add(consumer, digests)
end

---Waits until the receipts that are in the queue now are stored, by this checker or another.
---@package
function Checker:drain_receipts()
  local own_queue, target = assert(self.receipts), nil
  while not self.worker.stopping do
    local depth = self.worker.topology:depth(own_queue.queue, true)
    depth = depth and not depth.doubtful and depth or nil
    local backlog = depth and depth.messages + own_queue.active
    target = target or (backlog and own_queue.handled + backlog)
    task.wait({}, SETTLE_SECONDS, not depth)
    if (backlog == 0 and own_queue.active == 0) or (target and own_queue.handled >= target) then
      return
    end
  end
end

---Waits for a draining that starts after now. All checks that wait share one.
---@package
function Checker:catch_up()
  self.next_round = self.next_round or Condition.new()
  local round = self.next_round --[[@as moonpost.Condition]]
  if not self.catching_up then
    self.catching_up = true
    self.worker.loop:spawn(function()
      while self.next_round do
        local waiting = self.next_round --[[@as moonpost.Condition]]
        self.next_round = nil
        self:drain_receipts()
        waiting:notify_all()
      end
      self.catching_up = false
    end)
  end
  round:wait()
end

---@package
---@param publish fun(): true?, moonpost.Error?
function Checker:insist(publish)
  local sent, err = publish()
  while not sent do
    self.worker.log:warn("a check cannot be passed on yet: " .. tostring(err))
    task.wait({}, RETRY_SECONDS, true)
    sent, err = publish()
  end
end

---@package
---@param parcel string
---@return string|false? defect
function Checker:take_check(parcel)
  local check, defect = Check.read(parcel)
  if not check then
    return defect
  end
  local worker, digest, plan = self.worker, identity.of(check.route, check.id), check.check
  local complete = self.store:complete(digest, plan.expect)
  if not complete then
    -- The receipt may be waiting in the queue, as after any downtime of the checkers or of Redis.
    self:catch_up()
    complete = self.store:complete(digest, plan.expect)
  end
  if not complete and worker.stopping then
    -- A stop cuts the draining short, so the receipt may still be there for the next checker.
    return false
  end
  worker.events:emit(complete and "verified" or "unanswered", check)
  if complete then
    return nil
  elseif check.number < #plan.after then
    self:insist(function()
      return worker.checks:schedule(check, check.number + 1)
    end)
  end
  self:insist(function()
    return worker.checks:command(check, check.number)
  end)
end

---@param worker moonpost.Worker
---@return moonpost.Checker
function Checker.start(worker)
  local store = Receipts.new(worker.ledger, function()
    return worker.app.checked or 0
  end)
  return setmetatable({ worker = worker, store = store }, Checker)
end

---Once started it goes on, since checks may be under way for a route that a reload has removed.
---@param app moonpost.AppSpec
function Checker:apply(app)
  if app.checked and not self.checks then
    self.receipts = OwnQueue.new(self.worker, "receipts", function(body)
      return self:take_receipts(body)
    end)
    self.checks = OwnQueue.new(self.worker, "checks", function(body)
      return self:take_check(body)
    end)
  end
end

---@return boolean
---@return moonpost.Error?
function Checker:ready()
  if self.checks and self.receipts and self.receipts:ready() then
    return self.checks:ready()
  end
  return not self.checks
end

function Checker:stop()
  if self.checks and self.receipts then
    self.checks:stop()
    self.receipts:stop()
  end
end

---@return boolean
function Checker:idle()
  return not (self.checks and self.receipts) or (self.checks:idle() and self.receipts:idle())
end

return Checker
