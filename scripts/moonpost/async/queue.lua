-- A first-in, first-out queue. A push that runs out of memory leaves it as it was.

---@class moonpost.Queue
---@field size integer
---@field private first integer
---@field [integer] any
local Queue = {}
Queue.__index = Queue

---@return moonpost.Queue
function Queue.new()
  return setmetatable({ first = 1, size = 0 }, Queue)
end

---@param item any Not nil.
function Queue:push(item)
  local size = self.size
  self[self.first + size] = item
  self.size = size + 1
end

---Makes sure that the next push will not run out of memory. Until then `peek` and `pop` may give false for nil.
function Queue:reserve()
  self[self.first + self.size] = false
end

---Puts an item ahead of all others.
---@param item any Not nil.
function Queue:push_front(item)
  local first = self.first - 1
  self[first] = item
  self.first, self.size = first, self.size + 1
end

---@return any item Nil if the queue is empty.
function Queue:pop()
  local first, size = self.first, self.size
  local item = self[first]
  if size > 1 then
    self[first], self.first, self.size = nil, first + 1, size - 1
  else
    -- Starting again at 1 keeps the items in the table's array part.
    self[first], self.first, self.size = nil, 1, 0
  end
  return item
end

---@return any item The newest; nil if the queue is empty.
function Queue:pop_back()
  local last = self.first + self.size - 1
  local item = self[last]
  if item ~= nil then
    self[last], self.size = nil, self.size - 1
  end
  return item
end

---@param place? integer 1, the oldest, by default.
---@return any item
function Queue:peek(place)
  return self[self.first + (place or 1) - 1]
end

return Queue
