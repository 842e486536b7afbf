-- A heap of timers, ordered by due time and then by age, so that equal times fire in a repeatable order.

---@class moonpost.Timer
---@field at number
---@field serial integer
---@field callback fun(argument: any)
---@field argument any
---@field heap moonpost.TimerHeap
---@field index? integer
local Timer = {}
Timer.__index = Timer

---@class moonpost.TimerHeap
---@field serial integer
---@field [integer] moonpost.Timer
local TimerHeap = {}
TimerHeap.__index = TimerHeap

---@param a moonpost.Timer
---@param b moonpost.Timer
---@return boolean
local function before(a, b)
  return a.at < b.at or (a.at == b.at and a.serial < b.serial)
end

---Puts a timer into the hole at `index`, moving the hole up or down as the order demands.
---@param heap moonpost.TimerHeap
---@param timer moonpost.Timer
---@param index integer
local function place(heap, timer, index)
  while index > 1 and before(timer, heap[index // 2]) do
    local parent = heap[index // 2]
    heap[index], parent.index = parent, index
    index = index // 2
  end
  while true do
    local next_index = index * 2
    local child, sibling = heap[next_index], heap[next_index + 1]
    if sibling and before(sibling, child) then
      child, next_index = sibling, next_index + 1
    end
    if not (child and before(child, timer)) then
      break
    end
    heap[index], child.index = child, index
    index = next_index
  end
  heap[index], timer.index = timer, index
end

---Does nothing to a timer that has fired or was cancelled.
function Timer:cancel()
  local heap, index = self.heap, self.index
  if not index then
    return
  end
  self.index = nil
  local last = table.remove(heap)
  if last ~= self then
    place(heap, last, index)
  end
end

---@return moonpost.TimerHeap
function TimerHeap.new()
  return setmetatable({ serial = 0 }, TimerHeap)
end

---@param at number
---@param callback fun(argument: any)
---@param argument? any
---@return moonpost.Timer
function TimerHeap:add(at, callback, argument)
  self.serial = self.serial + 1
  local timer = setmetatable(
    { at = at, serial = self.serial, callback = callback, argument = argument, heap = self, index = 0 },
    Timer
  )
  place(self, timer, #self + 1)
  return timer
end

---@return number at `math.huge` when there is no timer.
function TimerHeap:next_due()
  return self[1] and self[1].at or math.huge
end

---Fires what is due. A timer that a callback adds waits for the next call.
---@param now number
function TimerHeap:fire(now)
  local newest = self.serial
  local timer = self[1]
  while timer and timer.at <= now and timer.serial <= newest do
    timer:cancel()
    timer.callback(timer.argument)
    timer = self[1]
  end
end

return TimerHeap
