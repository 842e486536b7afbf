-- Calls a function for each item that is pushed, in order, as if each had a task of its own.
--
-- One task goes from item to item for as long as the function does not wait; when it does, a new task takes over the
-- rest. A batch of quick items thus costs one coroutine, which stays in the processor's cache.

local task = require "moonpost.async.task"

---@class moonpost.Stage
---@field package loop moonpost.Loop
---@field package fn fun(item: any, first: any, second: any)
---@field package items any[] Three slots for each.
---@field package taken integer
---@field package size integer
---@field package driven boolean
local Stage = {}
Stage.__index = Stage

---@param loop moonpost.Loop
---@param fn fun(item: any, first: any, second: any)
---@return moonpost.Stage
function Stage.new(loop, fn)
  return setmetatable({ loop = loop, fn = fn, items = {}, taken = 0, size = 0, driven = false }, Stage)
end

---@param self moonpost.Stage
local function work(self)
  local loop, items, fn = self.loop, self.items, self.fn
  local now = loop.now
  repeat
    local at = self.taken
    local item, first, second = items[at + 1], items[at + 2], items[at + 3]
    items[at + 1], self.taken = false, at + 3
    if at + 3 == self.size then
      self.taken, self.size = 0, 0
    end
    fn(item, first or nil, second or nil)
  until self.size == 0 or now() > loop.turn_ends
end

---@param self moonpost.Stage
local function drive(self)
  local loop = self.loop
  while self.size > 0 do
    if loop.now() > loop.turn_ends then
      task.pass()
    else
      loop:start(work, self)
    end
  end
  self.driven = false
end

---Does not wait.
---@param item any
---@param first? any False arrives as nil, as it does for `second`.
---@param second? any
function Stage:push(item, first, second)
  local items, size = self.items, self.size
  items[size + 1], items[size + 2], items[size + 3], self.size = item, first or false, second or false, size + 3
  if not self.driven then
    self.driven = true
    self.loop:spawn(drive, self)
  end
end

return Stage
