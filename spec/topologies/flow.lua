-- Messages that keep flowing through two workers while a spec changes the servers beneath them.

local Load = require "spec.faults.load"
local assert = require "luassert"
local support = require "spec.support"
local task = require "moonpost.async.task"

local PER_TICK, TICK_SECONDS = 40, 0.02

local Flow = {}
Flow.__index = Flow

-- The options are those of the load.
function Flow.start(options)
  local load, loop = Load.new(options), task.current().loop
  local self = setmetatable({ load = load, processes = { load:worker(), load:worker(), load:sender() } }, Flow)
  support.cleanup(function()
    self.stopped = true
  end)
  loop:spawn(function()
    while not self.stopped do
      load:release(load.released - load:runs() < 2000 and PER_TICK or 0)
      task.sleep(TICK_SECONDS)
    end
  end)
  self:await(2000)
  return self
end

-- Waits until this many more messages have been accepted.
function Flow:await(count)
  self.load:await_accepted(self.load:accepted() + count)
end

-- `change` returns once the servers have done their part. Reports how long that took, and how much longer it was until
-- all that was accepted had settled, and new messages too.
function Flow:survive(title, change)
  local now = task.current().loop.now
  assert(self.load:settle(self.load:accepted() + 500), "the work does not flow before: " .. title)
  local started = now()
  change()
  local changed = now()
  local load = self.load
  if not load:settle(load:accepted() + 100, 60) then
    local stuck, status = load.numbers[load.settled + 1], load.app:run("status").stdout
    error(("after %q, the work stopped at message %s of %d:\n%s"):format(title, stuck, load:accepted(), status))
  end
  print(("     %s: the servers took %.1fs, and Moonpost %.1fs more"):format(title, changed - started, now() - changed))
end

-- Ends the flow, and returns the tally. A message that seems lost has `seconds` to turn up.
function Flow:tally(seconds)
  self.stopped = true
  self.load:await_accepted(self.load.released)
  local tally = self.load:tally(seconds)
  for _, process in ipairs(self.processes) do
    assert.is_nil(process:status())
  end
  return tally
end

-- Ends the flow, which must have lost, doubled and failed nothing.
function Flow:finish()
  local tally = self:tally()
  assert.same({}, tally.examples)
  assert.equal(self.load.released, tally.committed + tally.rejected)
  print(("     %d accepted, 0 lost, 0 double commits, %d repeated runs"):format(tally.accepted, tally.repeated))
end

return Flow.start
