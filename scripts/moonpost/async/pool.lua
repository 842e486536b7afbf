-- Runs jobs as tasks, a bounded number at a time, so that their calls to the servers share batches.

local Condition = require "moonpost.async.condition"

---@class moonpost.Pool
---@field private loop moonpost.Loop
---@field private size integer
---@field private busy integer
---@field private freed moonpost.Condition
---@field private err? any
local Pool = {}
Pool.__index = Pool

---@param loop moonpost.Loop
---@param size integer
---@return moonpost.Pool
function Pool.new(loop, size)
  return setmetatable({ loop = loop, size = size, busy = 0, freed = Condition.new() }, Pool)
end

---Waits until no job runs, and raises the first error that one raised.
function Pool:finish()
  while self.busy > 0 do
    self.freed:wait()
  end
  if self.err then
    error(self.err, 0)
  end
end

---Waits for room, and starts a job. Once a job has raised, this finishes instead.
---@param job fun()
function Pool:add(job)
  while self.busy >= self.size do
    self.freed:wait()
  end
  if self.err then
    self:finish()
  end
  self.loop:spawn(function()
    local ok, err = pcall(job)
    self.busy, self.err = self.busy - 1, self.err or (not ok and err or nil)
    self.freed:notify()
  end)
  self.busy = self.busy + 1
end

return Pool
