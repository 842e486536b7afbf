-- A first-in, first-out queue. A push that runs out of memory leaves it as it was.
--
-- The items lie in a ring whose free places hold false. Keys that kept rising would make Lua rehash the table again and
-- again, and a place that holds nil is slower to fill.

---@class moonpost.Queue
---@field size integer
---@field private ring any[]
---@field private capacity integer
---@field private skipped integer The places of the ring that come before the oldest item.
local Queue = {}
Queue.__index = Queue

local NO_RING = {}

---@return moonpost.Queue
function Queue.new()
  return setmetatable({ ring = NO_RING, capacity = 0, skipped = 0, size = 0 }, Queue)
end

---Makes sure that the next push needs no memory.
function Queue:reserve()
  local old, size = self.ring, self.size
  if size == self.capacity then
    local ring = {}
    for place = 1, math.max(2, 2 * size) do
      ring[place] = place <= size and old[(self.skipped + place - 1) % size + 1]
    end
    self.ring, self.capacity, self.skipped = ring, #ring, 0
  end
end

---@param item any Not nil.
function Queue:push(item)
  local size = self.size
  if size == self.capacity then
    self:reserve()
  end
  self.ring[(self.skipped + size) % self.capacity + 1] = item
  self.size = size + 1
end

---Puts an item ahead of all others.
---@param item any Not nil.
function Queue:push_front(item)
  self:reserve()
  local skipped = (self.skipped - 1) % self.capacity
  self.ring[skipped + 1], self.skipped, self.size = item, skipped, self.size + 1
end

---@return any item Nil if the queue is empty.
function Queue:pop()
  local size = self.size
  if size == 0 then
    return nil
  end
  local ring, place = self.ring, self.skipped + 1
  local item = ring[place]
  ring[place] = false
  self.skipped, self.size = place % self.capacity, size - 1
  return item
end

---@return any item The newest; nil if the queue is empty.
function Queue:pop_back()
  if self.size == 0 then
    return nil
  end
  local ring, place = self.ring, (self.skipped + self.size - 1) % self.capacity + 1
  local item = ring[place]
  ring[place], self.size = false, self.size - 1
  return item
end

---@param place? integer 1, the oldest, by default.
---@return any item Nil if the queue is shorter.
function Queue:peek(place)
  place = place or 1
  if place > self.size then
    return nil
  end
  return self.ring[(self.skipped + place - 1) % self.capacity + 1]
end

return Queue
