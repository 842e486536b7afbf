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

---Puts a timer into the hole at `index`, moving the hole up or down as the order demands. Only its first line can run
---out of memory, since it calls no function.
---@param heap moonpost.TimerHeap
---@param timer moonpost.Timer
---@param index integer
---@param size integer How many timers the heap is to have.
local function place(heap, timer, index, size)
  heap[index], heap[size + 1] = timer, nil
  local at, serial = timer.at, timer.serial
  while index > 1 do
    local parent = heap[index // 2]
    if parent.at < at or (parent.at == at and parent.serial < serial) then
      break
    end
    heap[index], parent.index = parent, index
    index = index // 2
  end
  while index * 2 <= size do
    local next_index = index * 2
    local child, other = heap[next_index], heap[next_index + 1]
    if other and (other.at < child.at or (other.at == child.at and other.serial < child.serial)) then
      child, next_index = other, next_index + 1
    end
    if at < child.at or (at == child.at and serial < child.serial) then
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
  local size = #heap
  if index < size then
    place(heap, heap[size], index, size - 1)
  else
    heap[size] = nil
  end
  self.index = nil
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
  local size = #self + 1
  place(self, timer, size, size)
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
