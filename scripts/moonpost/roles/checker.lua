-- The callback checker: stores consumers' receipts, and when a check falls due without all of them, schedules the
-- next check and asks a producer to send the message again.

local Condition = require "moonpost.async.condition"
local OwnQueue = require "moonpost.worker.own_queue"
local Receipts = require "moonpost.ledger.receipts"
local checks = require "moonpost.roles.producer.checks"
local json = require("moonpost.native").json
local task = require "moonpost.async.task"
local wire = require "moonpost.message.wire"

local SETTLE_SECONDS, RETRY_SECONDS = 0.1, 1

---@class moonpost.Checker: moonpost.Part
---@field counts { verified: integer, resent: integer }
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
  local note, reason = json.decode(body)
  if type(note) ~= "table" or type(note.consumer) ~= "string" or type(note.receipts) ~= "table" then
    return reason or "it has no `consumer` and `receipts`"
  end
  local digests = {}
  for index, receipt in ipairs(note.receipts) do
    if
      type(receipt) ~= "table"
      or type(receipt.route) ~= "string"
      or #receipt.route > 255
      or type(receipt.id) ~= "string"
    then
      return ("receipt %d has no `route` and `id` as strings"):format(index)
    end
    digests[index] = wire.identity(receipt.route, receipt.id)
    self.worker.producer:trace(receipt, "receipt", note.consumer)
  end
  self.store:add(note.consumer, digests)
end

---Waits until the receipts that are in the queue now are stored, by this checker or another.
---@package
function Checker:drain_receipts()
  local own_queue, target = assert(self.receipts), nil
  while not self.worker.stopping do
    local depth = self.worker.topology:depth(own_queue.queue)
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
  local check, properties, body = checks.read(parcel)
  if not (check and body) then
    return properties
  end
  local worker, digest, plan = self.worker, wire.identity(check.route, check.id), check.extras.check --[[@as table]]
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
  worker.producer:trace(check --[[@as any]], complete and "verified" or "unanswered", "check " .. check.number)
  if complete then
    self.counts.verified = self.counts.verified + 1
    return nil
  end
  self.counts.resent = self.counts.resent + 1
  local number = check.number
  if number < #plan.after then
    check.number = number + 1
    self:insist(function()
      return checks.schedule(worker, check, properties, body)
    end)
  end
  check.number = number
  self:insist(function()
    return checks.command(worker, check, properties, body)
  end)
end

---@param worker moonpost.Worker
---@return moonpost.Checker
function Checker.start(worker)
  local store = Receipts.new(worker.ledger, function()
    return worker.app.checked or 0
  end)
  return setmetatable({ worker = worker, store = store, counts = { verified = 0, resent = 0 } }, Checker)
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
