-- Gathers what tasks ask for in one turn, and hands it on as one piece of work.
--
-- One batch is under way at a time. An idle system therefore adds no delay, and a busy one makes larger batches.

local Queue = require "moonpost.async.queue"
local task = require "moonpost.async.task"

-- Redis's Lua can spread about 8,000 values into one call, and a script must stay short.
local MAX_ENTRIES, MAX_BYTES = 500, 4 * 1024 * 1024

---@class moonpost.Batch
---@field running boolean
---@field private loop moonpost.Loop
---@field private run fun(entries: any[])
---@field private open any[]|false The newest batch, until it is run.
---@field private max_bytes integer
---@field private max_entries integer
---@field private room integer Bytes that the open batch still takes.
---@field private queued moonpost.Queue Lists of entries.
local Batch = {}
Batch.__index = Batch

---@param loop moonpost.Loop
---@param run fun(entries: any[]) Runs in a task, and wakes the entries that wait.
---@param max_bytes? integer
---@param max_entries? integer
---@return moonpost.Batch
function Batch.new(loop, run, max_bytes, max_entries)
  return setmetatable({
    loop = loop,
    run = run,
    running = false,
    open = false,
    max_bytes = max_bytes or MAX_BYTES,
    max_entries = max_entries or MAX_ENTRIES,
    room = 0,
    queued = Queue.new(),
  }, Batch)
end

---@private
function Batch:drain()
  while self.queued.size > 0 do
    local entries = self.queued:pop()
    if entries == self.open then
      self.open = false
    end
    self.run(entries)
  end
  self.running = false
end

---An entry that does not fit starts the next batch. A large one thus goes alone, and fails alone if it is too large.
---@param entry any
---@param bytes? integer Its size, where that can be large.
function Batch:add(entry, bytes)
  local open, room = self.open, self.room - (bytes or 0)
  local count = open and #open + 1
  if count and room >= 0 and count <= self.max_entries then
    open[count], self.room = entry, room
    return
  end
  -- In this order a caller that runs out of memory leaves neither an empty batch nor one without a task.
  if not self.running then
    self.loop:spawn(self.drain, self)
    self.running = true
  end
  open = { entry }
  self.queued:push(open)
  self.open, self.room = open, self.max_bytes - (bytes or 0)
end

---Adds an entry, and waits until `run` wakes it.
---@param entry moonpost.Waiter
---@param bytes? integer
---@return any first
---@return any second
function Batch:call(entry, bytes)
  self:add(entry, bytes)
  return task.wait(entry)
end

return Batch
