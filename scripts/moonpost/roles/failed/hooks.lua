-- Finds the calls of `on_failed` and `on_recovered` that are due, and starts each in a task of its own.
--
-- It claims only what can start at once, by count and by bytes, and claims more whenever a call ends.

local Poller = require "moonpost.async.poller"

local AT_ONCE, SPARE_SECONDS = 32, 5

---@class moonpost.Hooks
---@field package needs moonpost.FailedNeeds
---@field package app moonpost.AppSpec
---@field package seconds number
---@field package call fun(owed: moonpost.OwedHook)
---@field package poller moonpost.Poller
---@field package active integer
---@field package bytes integer The size of the active calls' messages.
---@field package first integer The partition that is asked first.
local Hooks = {}
Hooks.__index = Hooks

---Says that a call may be due.
function Hooks:wake()
  self.poller:expect(0)
end

---@package
---@param owed moonpost.OwedHook
function Hooks:run(owed)
  self.call(owed)
  self.active, self.bytes = self.active - 1, self.bytes - owed.size
  self:wake()
end

---@package
---@return number? next_due
function Hooks:look()
  local needs, soonest = self.needs, nil
  -- The partitions take turns at being first, so that a backlog in one does not keep all the room.
  self.first = (self.first + 1) % needs.partitions
  for offset = 0, needs.partitions - 1 do
    local room = { calls = AT_ONCE - self.active, bytes = self.app.limits.held // 4 - self.bytes }
    local partition = (self.first + offset) % needs.partitions
    local claimed, next_due = needs.failures:claim_hooks(partition, self.app, room, self.seconds + SPARE_SECONDS)
    for _, owed in ipairs(claimed) do
      self.active, self.bytes = self.active + 1, self.bytes + owed.size
      needs.loop:spawn(self.run, self, owed)
    end
    soonest = next_due and math.min(next_due, soonest or next_due) or soonest
  end
  return soonest
end

---@param needs moonpost.FailedNeeds
---@param app moonpost.AppSpec
---@param seconds number The longest that a call takes.
---@param call fun(owed: moonpost.OwedHook)
---@return moonpost.Hooks
function Hooks.start(needs, app, seconds, call)
  local self = { needs = needs, app = app, seconds = seconds, call = call, active = 0, bytes = 0, first = 0 }
  setmetatable(self, Hooks)
  self.poller = Poller.start(needs.loop, function()
    return self:look()
  end)
  needs.events:subscribe("hooks", {
    hook_owed = function()
      self:wake()
    end,
  })
  return self
end

---@param app moonpost.AppSpec
function Hooks:apply(app)
  self.app = app
  self:wake()
end

function Hooks:stop()
  self.poller:stop()
end

---@return boolean
function Hooks:idle()
  return self.active == 0 and not self.poller.looking
end

return Hooks
