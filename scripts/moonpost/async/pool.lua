-- Runs jobs as tasks, bounded in number and in bytes, so that their calls to the servers share batches.

local Condition = require "moonpost.async.condition"

---@class moonpost.Pool
---@field private loop moonpost.Loop
---@field private size integer
---@field private busy integer
---@field private room number Bytes.
---@field private freed moonpost.Condition
---@field private err? any
local Pool = {}
Pool.__index = Pool

---@param loop moonpost.Loop
---@param size integer
---@param bytes? integer No job starts while those that run hold this much.
---@return moonpost.Pool
function Pool.new(loop, size, bytes)
  return setmetatable({ loop = loop, size = size, busy = 0, room = bytes or math.huge, freed = Condition.new() }, Pool)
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
---@param bytes? integer What it will hold.
function Pool:add(job, bytes)
  bytes = bytes or 0
  while self.busy >= self.size or self.room <= 0 do
    self.freed:wait()
  end
  if self.err then
    self:finish()
  end
  self.loop:spawn(function()
    local ok, err = pcall(job)
    self.busy, self.err = self.busy - 1, self.err or (not ok and err or nil)
    self.room = self.room + bytes
    self.freed:notify()
  end)
  self.busy, self.room = self.busy + 1, self.room - bytes
end

---Calls `job` for all of a list side by side, and waits until they have ended.
---@generic T
---@param loop moonpost.Loop
---@param list T[]
---@param job fun(item: T)
function Pool.each(loop, list, job)
  local pool = list[2] and Pool.new(loop, #list)
  for index = 2, #list do
    pool:add(function()
      job(list[index])
    end)
  end
  if list[1] then
    job(list[1])
  end
  if pool then
    pool:finish()
  end
end

---Calls some functions side by side, and gives the first result of each.
---@param loop moonpost.Loop
---@param ... fun(): any
---@return any ...
function Pool.all(loop, ...)
  local jobs, results = { ... }, {}
  Pool.each(loop, jobs, function(job)
    results[job] = job()
  end)
  for index, job in ipairs(jobs) do
    results[index] = results[job]
  end
  return table.unpack(results, 1, #jobs)
end

return Pool
