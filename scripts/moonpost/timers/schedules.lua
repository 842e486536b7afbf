-- The app's `timers`. Every worker waits for each tick, and Redis gives it to one of them.

local Condition = require "moonpost.async.condition"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local guard = require "moonpost.app.guard"
local text = require "moonpost.text"

-- A tick that no worker has taken after this long counts as missed. A long wait is cut up to follow clock steps.
local MISSED_MILLISECONDS, LONGEST_SLEEP = 5000, 60

---@class moonpost.Schedules: moonpost.Part
---@field package loop moonpost.Loop
---@field package log moonpost.Log
---@field package control moonpost.Control
---@field package generation moonpost.Generation
---@field package stopped? boolean
---@field package loops table<string, moonpost.Condition>
---@field package asked table<string, true> Timers that an operator wants run now.
---@field package running table<string, moonpost.Scope>
local Schedules = {}
Schedules.__index = Schedules

---@param spec moonpost.TimerSpec
---@param last integer Unix milliseconds.
---@return number tick Intervals count from the epoch, so that all workers agree on them.
local function tick_after(spec, last)
  if spec.schedule then
    return (spec.schedule:next(last // 1000) or math.huge) * 1000
  end
  local every = duration.milliseconds(spec.every)
  return (last // every + 1) * every
end

Schedules.tick_after = tick_after

---@package
---@param name string
---@param tick number
---@param missed boolean
function Schedules:fire(name, tick, missed)
  local generation = self.generation
  local spec = generation.app.timers[name]
  if spec then
    local scope = generation:scope(spec.timeout)
    self.running[name] = scope
    local fault =
      faults.outcome(generation:call(scope, spec.handler, { name = name, time = tick / 1000, missed = missed }))
    self.running[name] = nil
    if fault then
      self.log:error("the timer failed: " .. fault.text, { timer = name })
    end
  end
end

---@package
---@param name string
function Schedules:follow(name)
  local changed = self.loops[name]
  local _, last, now = self.control:tick(name)
  while self.generation.app.timers[name] and not self.stopped do
    local spec = self.generation.app.timers[name]
    local tick, ours = tick_after(spec, last), false
    if self.asked[name] then
      self.asked[name] = nil
      local taken
      taken, _, now = self.control:tick(name, "asked")
      if taken then
        self:fire(name, now, false)
      end
      _, last, now = self.control:tick(name)
    elseif spec.every and last > now then
      -- Redis's clock has stepped back. An interval starts anew, whereas a cron tick must not come twice.
      _, last, now = self.control:tick(name, last)
    elseif tick > now then
      local alarm = self.loop:after((tick - now + 1) / 1000, changed.notify, changed)
      changed:wait(LONGEST_SLEEP, true)
      alarm:cancel()
      _, last, now = self.control:tick(name)
    else
      ours, last, now = self.control:tick(name, last)
    end
    if ours then
      -- All the ticks that were missed count as one, unless a recent one is due anyway.
      local recent = tick_after(spec, math.max(math.floor(tick) - 1, last - MISSED_MILLISECONDS))
      local missed = recent > last
      if not (missed and spec.missed == "skip") then
        self:fire(name, missed and tick or recent, missed)
        _, last, now = self.control:tick(name)
      end
    end
  end
  self.loops[name] = nil
end

---@param needs { loop: moonpost.Loop, log: moonpost.Log, control: moonpost.Control }
---@return moonpost.Schedules
function Schedules.start(needs)
  return setmetatable(
    { loop = needs.loop, log = needs.log, control = needs.control, loops = {}, running = {}, asked = {} },
    Schedules
  )
end

---@package
function Schedules:wake()
  for _, name in ipairs(text.keys(self.loops)) do
    self.loops[name]:notify()
  end
end

---@param asked string[] The timers that an operator wants run now, as the heartbeat has brought them.
function Schedules:hear(asked)
  for _, name in ipairs(asked) do
    if self.loops[name] then
      self.asked[name] = true
      self.loops[name]:notify()
    end
  end
end

---@param app moonpost.AppSpec
---@param generation moonpost.Generation
function Schedules:apply(app, generation)
  self.generation = generation
  self:wake()
  for _, name in ipairs(text.keys(app.timers)) do
    if not self.loops[name] then
      self.loops[name] = Condition.new()
      self.loop:spawn(self.follow, self, name)
    end
  end
end

function Schedules:stop()
  self.stopped = true
  self:wake()
end

---@return boolean
function Schedules:idle()
  return next(self.running) == nil
end

function Schedules:abort()
  for _, name in ipairs(text.keys(self.running)) do
    guard.stop(self.running[name], errors.new("cancelled", "the worker is stopping"))
  end
end

return Schedules
