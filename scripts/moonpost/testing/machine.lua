-- One simulated process: a host without real I/O, and a loop of its own that the world steps.

local Link = require "moonpost.testing.link"
local errors = require "moonpost.errors"
local list = require "moonpost.testing.list"
local native = require "moonpost.native"
local sockets = require "moonpost.testing.sockets"
local task = require "moonpost.async.task"

-- The loop reads the clock after each task that it runs, so this many readings in one turn mean it will never end.
local MAX_READINGS = 1000000
-- From the block that is reserved for documentation, so it leads nowhere.
local RESOLVED = "192.0.2.1"

---@class moonpost.testing.MachineOptions
---@field name? string Its host name.
---@field env? table<string, string> Its whole environment.
---@field log? fun(line: string) Takes its log in place of `lines`.

---@class moonpost.testing.Machine
---@field world moonpost.testing.World
---@field name string
---@field host moonpost.Host
---@field loop moonpost.Loop
---@field lines string[] What it has logged.
---@field links moonpost.testing.Link[] Those that it has not closed.
---@field alive boolean
---@field paused boolean
---@field package budget moonpost.Budget
---@field package busy_until number Its code has held the CPU up to this time, which the world may not have reached.
---@field package skew number
---@field package readings integer
---@field package news integer[]
---@field package has table<integer, boolean>
---@field private unflushed moonpost.testing.Link[]
local Machine = {}
Machine.__index = Machine

---@param self moonpost.testing.Machine
---@param pid integer
---@param options moonpost.testing.MachineOptions
---@return moonpost.Host
local function make_host(self, pid, options)
  local world, random, env = self.world, self.world.random:fork(), options.env or {}
  local host = { hostname = self.name, pid = pid, amqp = {}, redis = {}, resolver = {} }
  function host.number_of(app)
    if not world.numbers[app] then
      world.numbers.last = world.numbers.last + 1
      world.numbers[app] = world.numbers.last
    end
    return world.numbers[app]
  end

  function host.now()
    local readings = self.readings + 1
    self.readings = readings
    if readings > MAX_READINGS then
      errors.raise("livelock", "the tasks of %s keep waking each other without time passing", self.name)
    end
    return world.now < self.busy_until and self.busy_until or world.now
  end

  function host.time()
    return world.epoch + math.max(world.now, self.busy_until) + self.skew
  end

  function host.random(count)
    return random:bytes(count)
  end

  function host.wait()
    error "a simulated loop is stepped by its world, and cannot be run by itself"
  end

  function host.ready()
    local id = table.remove(self.news, 1)
    if id then
      self.has[id] = nil
    end
    return id
  end

  function host.log(line)
    if options.log then
      options.log(line)
    else
      self.lines[#self.lines + 1] = line
    end
  end

  function host.limit_memory(bytes)
    self.budget:limit(bytes)
  end

  function host.getenv(name)
    return env[name]
  end

  function host.amqp.connect(id, address)
    return sockets.amqp(Link.open(self, id, address, "amqp"))
  end

  function host.redis.connect(id, address)
    return sockets.redis(Link.open(self, id, address, "redis"))
  end

  function host.resolver.lookup(id)
    self:signal(id)
    return {
      result = function()
        return { RESOLVED }
      end,
      close = function() end,
    }
  end

  return host --[[@as moonpost.Host]]
end

---@param world moonpost.testing.World
---@param number integer
---@param options moonpost.testing.MachineOptions
---@return moonpost.testing.Machine
function Machine.new(world, number, options)
  local self = setmetatable({
    world = world,
    name = options.name or ("machine-" .. number),
    lines = {},
    links = {},
    alive = true,
    paused = false,
    budget = native.budget(),
    busy_until = 0,
    skew = 0,
    readings = 0,
    news = {},
    has = {},
    unflushed = {},
  }, Machine)
  self.host = make_host(self, 1000 + number, options)
  self.loop = task.loop(self.host)
  return self
end

---Marks an id as ready.
---@param id integer
function Machine:signal(id)
  if not self.has[id] then
    self.has[id], self.news[#self.news + 1] = true, id
  end
end

---@return boolean runs Whether its loop can turn.
function Machine:runs()
  return not self.paused and self.busy_until <= self.world.now
end

---Lets the running code hold the CPU for virtual time: this machine's clock jumps ahead, and it gets no further turn
---until the world has caught up.
---@param seconds number
function Machine:spin(seconds)
  self.busy_until = self.host.now() + seconds
  self.world.timers:add(self.busy_until, self.world.touch, self.world)
end

---@return boolean
function Machine:has_news()
  return self.news[1] ~= nil and self:runs()
end

---Has a link flushed at the end of this turn, as the real host does before it sleeps.
---@param link moonpost.testing.Link
function Machine:flush_later(link)
  self.unflushed[#self.unflushed + 1] = link
end

---@return boolean busy Whether another turn has work at this instant.
function Machine:turn()
  if not self:runs() then
    return false
  end
  local loop, world = self.loop, self.world
  if loop.timers:next_due() <= world.now then
    world:touch()
  end
  self.readings = 0
  local budget <close> = self.budget
  budget:use()
  local busy = loop:turn()
  local unflushed = self.unflushed
  if unflushed[1] then
    self.unflushed = {}
    for _, link in ipairs(unflushed) do
      link:flush()
    end
  end
  return busy or loop.timers:next_due() <= world.now or loop.polls:next_due() <= world.now
end

---As `kill -9`: what it had not flushed is lost, its connections close, and it gets no further turn.
function Machine:kill()
  self.alive, self.paused = false, true
  list.remove(self.world.machines, self)
  for _, link in ipairs(list.copy(self.links)) do
    link:abandon()
  end
  self.world:touch()
end

---As SIGSTOP. A broker drops its connections after two heartbeats.
function Machine:pause()
  self:set_paused(true)
end

function Machine:resume()
  self:set_paused(not self.alive)
end

---@private
---@param paused boolean
function Machine:set_paused(paused)
  self.paused = paused
  for _, link in ipairs(self.links) do
    link:watch_pulse()
  end
  self.world:touch()
end

---Steps the wall clock, and leaves the monotonic one alone.
---@param seconds number
function Machine:step_clock(seconds)
  self.skew = self.skew + seconds
  self.world:touch()
end

return Machine
