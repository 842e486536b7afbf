-- The callback checker: makes sure that a send with check delivery reaches every consumer that its route expects.
--
-- The sender publishes the message and, to a wait queue, its first check, which holds a copy (producer/checks.lua).
--
--   receipts   each consumer that has settled the message sends a receipt, which is stored in the ledger
--   check      when a check falls due and all receipts are there, it ends
--   catch up   otherwise the receipts that still stand in their queue are stored first, and it looks again
--   resend     if one is still missing, the next check is scheduled, and then a producer is told to send the message
--              again. After the last check that producer reports it as failed instead (producer/resender.lua).
--
-- A check is acked only once the next check and the command to resend are confirmed.

local Check = require "moonpost.message.check"
local Condition = require "moonpost.async.condition"
local Receipt = require "moonpost.message.receipt"
local Receipts = require "moonpost.ledger.receipts"
local identity = require "moonpost.message.identity"
local task = require "moonpost.async.task"

local SETTLE_SECONDS, RETRY_SECONDS = 0.1, 1

---@class moonpost.CheckerNeeds
---@field loop moonpost.Loop
---@field log moonpost.Log
---@field events moonpost.Events
---@field ledger moonpost.Ledger
---@field take_queue moonpost.TakeQueue
---@field depth fun(queue: string, consumed: boolean?): moonpost.Depth?, moonpost.Error?
---@field schedule fun(check: moonpost.DueCheck, number: integer): true?, moonpost.Error? The producer's, as is the next.
---@field command fun(check: moonpost.DueCheck, number: integer): true?, moonpost.Error?

---@class moonpost.Checker: moonpost.Part, moonpost.CheckerNeeds
---@field package app moonpost.AppSpec
---@field package store moonpost.Receipts
---@field package receipts? moonpost.OwnQueue
---@field package checks? moonpost.OwnQueue
---@field package next_round? moonpost.Condition
---@field package catching_up? boolean
---@field package stopped? boolean
local Checker = {}
Checker.__index = Checker

-- Receipts -----------------------------------------------------------------------------------------------------------

---A receipt that comes after the last check still turns the failure record to `success`.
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
  self.events:emit("receipts", receipts, consumer)
  self.store:add(consumer, digests)
end

-- Check --------------------------------------------------------------------------------------------------------------

---@package
---@param parcel string
---@return string|false? defect
function Checker:take_check(parcel)
  local check, defect = Check.read(parcel)
  if not check then
    return defect
  end
  local digest, expect = identity.of(check.route, check.id), check.check.expect
  local complete = self.store:complete(digest, expect)
  if not complete then
    -- The receipt may be waiting in the queue, as after any downtime of the checkers or of Redis.
    self:catch_up()
    complete = self.store:complete(digest, expect)
  end
  if complete then
    self.events:emit("verified", check)
  elseif self.stopped then
    return false -- A stop cuts the catching up short, so the receipt may still be there for the next checker.
  else
    self.events:emit("unanswered", check)
    self:resend(check)
  end
end

-- Catch up -----------------------------------------------------------------------------------------------------------

---Waits until the receipts that are in the queue now are stored, by this checker or another.
---@package
function Checker:drain_receipts()
  local own_queue, target = assert(self.receipts), nil
  while not self.stopped do
    local depth = self.depth(own_queue.queue, true)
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
    self.loop:spawn(function()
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

-- Resend -------------------------------------------------------------------------------------------------------------

---@package
---@param check moonpost.DueCheck
function Checker:resend(check)
  local plan = check.check
  if check.number < #plan.after then
    self:insist(self.schedule, check, check.number + 1)
  end
  self:insist(self.command, check, check.number)
end

---@package
---@param publish fun(check: moonpost.DueCheck, number: integer): true?, moonpost.Error?
---@param check moonpost.DueCheck
---@param number integer
function Checker:insist(publish, check, number)
  local sent, err = publish(check, number)
  while not sent do
    self.log:warn("a check cannot be passed on yet: " .. tostring(err))
    task.wait({}, RETRY_SECONDS, true)
    sent, err = publish(check, number)
  end
end

-- The part -----------------------------------------------------------------------------------------------------------

---@param needs moonpost.CheckerNeeds Becomes the checker.
---@return moonpost.Checker
function Checker.start(needs)
  local self = setmetatable(needs, Checker) --[[@as moonpost.Checker]]
  self.store = Receipts.new(self.ledger, function()
    return self.app.checked or 0
  end)
  return self
end

---Once started it goes on, since checks may be under way for a route that a reload has removed.
---@param app moonpost.AppSpec
function Checker:apply(app)
  self.app = app
  if app.checked and not self.checks then
    self.receipts = self.take_queue("receipts", function(body)
      return self:take_receipts(body)
    end)
    self.checks = self.take_queue("checks", function(body)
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
  self.stopped = true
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
