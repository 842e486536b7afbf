-- Chooses a subscription's prefetch: how many deliveries the broker may send before we ack.
--
-- Too few leave quick handlers idle for a round trip. Too many keep work from other workers, and fill the memory, since
-- AMQP has no limit in bytes. So it follows the pace of the work and the size of the bodies.

local MOST = 1024
-- After a burst the pace falls to a tenth in about ten periods, so that a gap between bursts changes nothing.
local DECAY = 0.8

---@class moonpost.Window
---@field least integer The prefetch for slow work on small bodies.
---@field fixed boolean It is `least`, whatever happens.
---@field bytes integer What the deliveries in hand should stay within.
---@field waiting integer Deliveries in hand that wait for something else than their turn, and so make no work.
---@field pace number Deliveries that are settled in a period.
---@field private largest integer Of the recent bodies.
---@field private seen? integer The largest body of this period.
---@field private guessed boolean No body has been seen yet.
local Window = {}
Window.__index = Window

Window.PERIOD_SECONDS = 0.1

---@param largest integer The size that bodies are taken to have until the first one has come.
---@return moonpost.Window
function Window.new(largest)
  local window = { least = 1, fixed = false, bytes = 0, waiting = 0, pace = 0, largest = largest, guessed = true }
  return setmetatable(window, Window)
end

---@param size integer Of the largest body that has just arrived.
function Window:saw(size)
  self.seen, self.largest = math.max(size, self.seen or 0), self.guessed and size or math.max(size, self.largest)
  self.guessed = false
end

---@param settled integer Deliveries, in the period that has ended.
function Window:end_period(settled)
  self.pace = math.max(settled, self.pace >= 1 and self.pace * DECAY or 0)
  self.largest, self.seen = self.seen and math.max(self.seen, self.largest // 2) or self.largest, nil
end

---@return integer prefetch
function Window:size()
  if self.fixed then
    return self.least
  end
  local by_work = math.max(self.least, math.min(2 * math.max(self.waiting, math.floor(self.pace)), MOST))
  return math.max(1, math.min(by_work, self.bytes // math.max(self.largest, 1)))
end

---A change takes a new subscription, so a small one is made only to come back to rest.
---@param prefetch integer The one in force.
---@return boolean
function Window:outgrows(prefetch)
  local size = self:size()
  local resting = size == self.least and self.pace == 0
  return size ~= prefetch and (self.fixed or resting or size >= 2 * prefetch or 3 * size <= prefetch)
    or (size > prefetch and (size == MOST or size == self.least))
end

return Window
