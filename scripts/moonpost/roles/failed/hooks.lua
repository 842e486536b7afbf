-- Calls `on_failed` and `on_recovered`: at least once for each turn of a record, and in the order of its turns.
--
-- What is owed stands in the ledger, so a hook that fails, or whose worker dies, is called again without holding
-- up the failed queue.

local Condition = require "moonpost.async.condition"
local Poller = require "moonpost.async.poller"
local duration = require "moonpost.duration"
local faults = require "moonpost.app.faults"
local triage = require "moonpost.operations.triage"

local AT_ONCE, WITHOUT_HOOKS, TIMEOUT_SECONDS = 16, 500, 30
local RETRY = { 1, 10, 60, 300, 1800, 3600 }

---@class moonpost.Hooks: moonpost.Part
---@field package worker moonpost.Worker
---@field package poller moonpost.Poller
---@field package active integer
---@field package finished moonpost.Condition
local Hooks = {}
Hooks.__index = Hooks

---@package
---@param owed moonpost.OwedHook
function Hooks:call(owed)
  local worker, retry_in = self.worker, nil
  local generation = worker.generation
  local hook = owed.hook and generation.app[owed.hook]
  local record = hook and worker.failures:get(owed.ref)
  if hook and record then
    local failure = triage.detail(worker, record)
    failure.status = owed.hook == "on_failed" and "failed" or "success"
    local fault = faults.outcome(generation:call(generation:scope(TIMEOUT_SECONDS), hook, failure))
    if fault then
      retry_in = RETRY[math.min(owed.failures + 1, #RETRY)]
      local fields = { id = record.id, consumer = record.consumer, retry_in = duration.format(retry_in) }
      worker.log:error(("%s failed: %s"):format(owed.hook, fault.text), fields)
    end
  end
  worker.failures:settle_hook(owed, retry_in)
  self.active = self.active - 1
  self.finished:notify()
end

---@package
---@return number? next_due
function Hooks:look()
  local worker, soonest = self.worker, nil
  local most = (worker.app.on_failed or worker.app.on_recovered) and AT_ONCE or WITHOUT_HOOKS
  for partition = 0, worker.ledger.partitions - 1 do
    local claimed, next_due = worker.failures:claim_hooks(partition, most, TIMEOUT_SECONDS + 5)
    for _, owed in ipairs(claimed) do
      self.active, next_due = self.active + 1, 0
      worker.loop:spawn(self.call, self, owed)
    end
    while self.active > 0 do
      self.finished:wait()
    end
    soonest = next_due and math.min(next_due, soonest or next_due) or soonest
  end
  return soonest
end

---@param worker moonpost.Worker
---@return moonpost.Hooks
function Hooks.start(worker)
  local self = setmetatable({ worker = worker, active = 0, finished = Condition.new() }, Hooks)
  self.poller = Poller.start(worker.loop, function()
    return self:look()
  end)
  worker.events:subscribe("hooks", {
    hook_owed = function()
      self.poller:expect(0)
    end,
  })
  return self
end

function Hooks:stop()
  self.poller:stop()
end

---@return boolean
function Hooks:idle()
  return not self.poller.looking
end

return Hooks
