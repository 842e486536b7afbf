-- A virtual clock with machines and servers under it. Nothing here waits: time moves only when it is told to.

local Broker = require "moonpost.testing.broker"
local Machine = require "moonpost.testing.machine"
local Random = require "moonpost.testing.random"
local Redis = require "moonpost.testing.redis"
local TimerHeap = require "moonpost.async.timer_heap"
local errors = require "moonpost.errors"

-- 2030-01-01T00:00:00Z.
local EPOCH = 1893456000
-- Longer than the period of any `Loop:poll`, so each of them sees every change.
local ATTENTION_SECONDS = 12
-- Sums of spans are off by rounding, and the roles wake a millisecond after a time that Redis keeps. Neither must
-- decide whether a timer is inside a span.
local SLACK_SECONDS = 0.0015

---@class moonpost.testing.WorldOptions
---@field seed? integer 1 by default.
---@field time? number The Unix time at which the world begins; the start of 2030 (UTC) by default.

---Sees each request and each event as it enters a link, and returns the seconds that it takes to cross, if any. It may
---also cut or silence the link, which then loses or holds this item as well.
---@alias moonpost.testing.Transit fun(link: moonpost.testing.Link, item: table, to_server: boolean): number?

---@class moonpost.testing.World
---@field now number Virtual seconds since the beginning.
---@field epoch number The Unix time at the beginning.
---@field random moonpost.testing.Random
---@field machines moonpost.testing.Machine[] Those that are alive.
---@field servers table<string, moonpost.testing.Server> By "host:port".
---@field transit? moonpost.testing.Transit
---@field outside? fun(): boolean Waits for real I/O that is under way, and says whether that has brought news.
---@field max_turns integer How many turns at one instant count as a livelock.
---@field attention number For how many seconds after a change polls fire on time. Less is faster, and makes them late.
---@field lacking string[] What was asked of an in-memory server that it cannot do.
---@field numbers table<table|"last", integer> Of the apps that were given as tables.
---@field timers moonpost.TimerHeap Their firing is a change.
---@field crossings moonpost.TimerHeap Items on links. Polls cause them, so they are no change.
---@field private changed_at number
---@field private started integer
---@field private running boolean
local World = {}
World.__index = World

---@param options? moonpost.testing.WorldOptions
---@return moonpost.testing.World
function World.new(options)
  options = options or {}
  return setmetatable({
    now = 0.0,
    epoch = options.time or EPOCH,
    random = Random.new(options.seed or 1),
    machines = {},
    servers = {},
    max_turns = 200000,
    attention = ATTENTION_SECONDS,
    lacking = {},
    numbers = { last = 0 },
    timers = TimerHeap.new(),
    crossings = TimerHeap.new(),
    changed_at = 0.0,
    started = 0,
    running = false,
  }, World)
end

---Starts a machine.
---@param options? moonpost.testing.MachineOptions
---@return moonpost.testing.Machine
function World:machine(options)
  self.started = self.started + 1
  local machine = Machine.new(self, self.started, options or {})
  self.machines[#self.machines + 1] = machine
  self:touch()
  return machine
end

---The broker with this host name, which is started on first use.
---@param name? string "rabbitmq" by default.
---@return moonpost.testing.Broker
function World:broker(name)
  name = name or "rabbitmq"
  return self.servers[name .. ":5672"] --[[@as moonpost.testing.Broker]] or Broker.new(self, name, 5672)
end

---The Redis with this host name, which is started on first use.
---@param name? string "redis" by default.
---@return moonpost.testing.Redis
function World:redis(name)
  name = name or "redis"
  return self.servers[name .. ":6379"] --[[@as moonpost.testing.Redis]] or Redis.new(self, name, 6379)
end

---@param seconds number
---@param callback fun(argument: any)
---@param argument? any
---@return moonpost.Timer
function World:after(seconds, callback, argument)
  return self.timers:add(self.now + seconds, callback, argument)
end

---Notes a change, after which polls are not skipped for a while.
function World:touch()
  self.changed_at = self.now
end

---Notes what an in-memory server cannot do, so that the spec fails even if the caller swallows the error.
---@param what string
function World:lack(what)
  self.lacking[#self.lacking + 1] = what
end

---Runs until nothing is left to do at this instant.
---@private
---@param stop? fun(): any Ends the run early.
function World:settle(stop)
  local now, timers, crossings, machines = self.now, self.timers, self.crossings, self.machines
  for _ = 1, self.max_turns do
    if timers:next_due() <= now then
      self.changed_at = now
      timers:fire(now)
    end
    crossings:fire(now)
    local busy, count, index = false, #machines, 1
    while machines[index] do
      busy = machines[index]:turn() or busy
      index = index + 1
    end
    -- A turn may have given news to a machine that had its own already, or killed one and so moved the others up.
    for later = 1, #machines do
      busy = busy or machines[later]:has_news()
    end
    busy = busy or #machines ~= count or timers:next_due() <= now or crossings:next_due() <= now
    if (stop and stop()) or not (busy or (self.outside and self.outside())) then
      return
    end
  end
  errors.raise(
    "livelock",
    "still busy after %d turns without time passing: does a handler send a message that leads back to itself?",
    self.max_turns
  )
end

---@private
---@return number at The next time at which something can happen.
function World:next_stop()
  local due, poll = math.min(self.timers:next_due(), self.crossings:next_due()), math.huge
  for _, machine in ipairs(self.machines) do
    if machine:runs() then
      due = math.min(due, machine.loop.timers:next_due())
      poll = math.min(poll, machine.loop.polls:next_due())
    end
  end
  return poll < due and poll <= self.changed_at + self.attention and poll or due
end

---Runs what is due now, then moves the clock on, stopping at each timer.
---@param seconds number
---@param done? fun(): any Stops the clock early, once it holds and that instant is quiet.
---@param abrupt? boolean Stop as soon as `done` holds, with work left at that instant.
---@return boolean done
function World:advance(seconds, done, abrupt)
  if self.running then
    errors.raise("invalid", "the virtual clock cannot be driven from a handler, a stub or t:run: do it in the spec")
  end
  self.running, self.changed_at = true, self.now
  local _ <close> = setmetatable({}, {
    __close = function()
      self.running = false
    end,
  })
  local target = self.now + seconds
  while true do
    self:settle(abrupt and done or nil)
    if done and done() then
      return true
    end
    local stop = self:next_stop()
    if stop <= target + (seconds > 0 and SLACK_SECONDS or 0) then
      self.now = math.max(self.now, stop)
    elseif self.now < target then
      self.now = target
    else
      return false
    end
  end
end

---Runs until the world is quiet, without moving the clock.
function World:drain()
  self:advance(0)
end

return World
