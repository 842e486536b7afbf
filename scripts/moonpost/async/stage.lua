-- Calls a function for each item that a source gives, as if each had a task of its own.
--
-- One task goes from item to item for as long as the function does not wait; when it does, a new task takes over. A
-- list of quick items thus costs one coroutine. When the loop's turn is over, other tasks and stages go first.

local task = require "moonpost.async.task"

---@class moonpost.Stage
---@field package loop moonpost.Loop
---@field package take fun(owner: any): any
---@field package fn fun(owner: any, item: any)
---@field package owner any
---@field package dry? boolean The source had nothing when it was last asked.
---@field package driven boolean
local Stage = {}
Stage.__index = Stage

---@param loop moonpost.Loop
---@param owner any
---@param take fun(owner: any): any Gives the next item, or nil if none can start now. It must not wait.
---@param fn fun(owner: any, item: any) May wait.
---@return moonpost.Stage
function Stage.new(loop, owner, take, fn)
  return setmetatable({ loop = loop, owner = owner, take = take, fn = fn, driven = false }, Stage)
end

---@param self moonpost.Stage
local function work(self)
  local loop, owner, take, fn = self.loop, self.owner, self.take, self.fn
  local now = loop.now
  repeat
    local item = take(owner)
    if not item then
      self.dry = true
      return
    end
    if not self.driven then
      self:wake() -- In case this item waits, and there are more.
    end
    fn(owner, item)
  until now() > loop.turn_ends
  self:wake()
end

---@param self moonpost.Stage
local function drive(self)
  local loop = self.loop
  while not self.dry do
    if loop.now() > loop.turn_ends then
      task.pass()
    else
      loop:start(work, self)
    end
  end
  self.driven = false
end

---Says that the source may have an item. Does not wait.
function Stage:wake()
  self.dry = false
  if not self.driven then
    self.loop:spawn(drive, self)
    self.driven = true
  end
end

return Stage
