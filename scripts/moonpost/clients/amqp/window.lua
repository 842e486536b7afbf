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
---@field private falling? boolean The pace is only what is left of an earlier one.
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
---@return boolean news It changes how many bodies fit.
function Window:saw(size)
  local news = self.guessed or size > self.largest
  if news then
    self.largest, self.guessed = size, false
  end
  if size > (self.seen or -1) then
    self.seen = size
  end
  return news
end

---@param settled integer Deliveries, in the period that has ended.
function Window:end_period(settled)
  local rest = self.pace >= 1 and self.pace * DECAY or 0
  self.pace, self.falling = math.max(settled, rest), settled < rest
  self.largest, self.seen = self.seen and math.max(self.seen, self.largest // 2) or self.largest, nil
end

---@private
---@return integer count How many of the recent bodies fit.
function Window:room()
  return math.max(1, self.bytes // math.max(self.largest, 1))
end

---@return integer prefetch
function Window:size()
  if self.fixed then
    return self.least
  end
  local by_work = math.max(self.least, math.min(2 * math.max(self.waiting, math.floor(self.pace)), MOST))
  return math.min(by_work, self:room())
end

---@param prefetch integer The one in force.
---@return boolean trickle The least prefetch is in force, and is ample for this pace.
function Window:is_trickle(prefetch)
  return not self.fixed and prefetch == self.least and 2 * self.pace <= prefetch
end

---A change takes a new subscription, which fetches a whole prefetch anew. So it is made only by a large step or to an
---end of the range, and not on the way down.
---@param prefetch integer The one in force.
---@return boolean
function Window:outgrows(prefetch)
  local size = self:size()
  if size == prefetch or self.fixed or size == self.least then
    return size ~= prefetch and (size > prefetch or self.fixed or 4 * self.pace <= size)
  elseif size > prefetch then
    return size >= 2 * prefetch or size == MOST
  end
  return 3 * size <= prefetch and (not self.falling or size == self:room())
end

return Window
