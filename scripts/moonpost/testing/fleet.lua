-- An app's workers in a virtual world, each on a machine of its own, and the ways to start, call and end them.

local Worker = require "moonpost.worker"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json

-- No call of a spec waits longer than this in virtual time.
local PATIENCE_SECONDS = 86400
local FOLLOWED = [[
  parked kept waiting started step step_ended step_recorded ended duplicate retried deferred failed excused
]]

---@class moonpost.testing.FleetOptions
---@field app string|table
---@field roles string[]
---@field env table<string, string> With the servers' URLs.
---@field bindings table<string, { binding: fun(self: any, machine: moonpost.testing.Machine): any }> By the host's field.
---@field connected? fun(member: moonpost.testing.Member) Called before the worker starts its roles.
---@field observer? fun(member: moonpost.testing.Member, event: string, consumer: string, delivery: moonpost.Delivery, detail: any)

---@class moonpost.testing.Member
---@field place integer Its index, which its successor takes over.
---@field machine moonpost.testing.Machine
---@field worker moonpost.Worker Absent while the app loads.
---@field started? boolean

---@class moonpost.testing.LogEntry
---@field level "debug"|"info"|"warn"|"error"
---@field message string
---@field time string
---@field [string] any

---@class moonpost.testing.Fleet
---@field options moonpost.testing.FleetOptions
---@field members moonpost.testing.Member[]
---@field machines table<moonpost.testing.Machine, true> All that it has ever had.
---@field logs moonpost.testing.LogEntry[]
---@field private world moonpost.testing.World
local Fleet = {}
Fleet.__index = Fleet

---@param world moonpost.testing.World
---@param options moonpost.testing.FleetOptions
---@return moonpost.testing.Fleet
function Fleet.new(world, options)
  return setmetatable({ world = world, options = options, members = {}, machines = {}, logs = {} }, Fleet)
end

---The `os` library for the app's files, with the machine's environment and clock.
---@param host moonpost.Host
---@return table
local function virtual_os(host)
  local library = { getenv = host.getenv }
  function library.time(date)
    return date and os.time(date) or math.floor(host.time())
  end
  function library.date(format, time)
    return os.date(format, time or library.time())
  end
  return setmetatable(library, { __index = os })
end

---@param member moonpost.testing.Member
---@param observer function
---@return moonpost.Listeners listeners That tell the observer of each delivery's events.
local function listeners_for(member, observer)
  local listeners = {}
  for event in FOLLOWED:gmatch "%S+" do
    listeners[event] = function(delivery, detail)
      observer(member, event, delivery.consumer, delivery, detail)
    end
  end
  function listeners.done(deliveries)
    for _, delivery in ipairs(deliveries) do
      observer(member, "done", delivery.consumer, delivery)
    end
  end
  return listeners
end

---Starts a worker, which gets going as the world runs. If it cannot, the fleet ends and the run raises why.
---@param place integer
---@return moonpost.testing.Member
function Fleet:start(place)
  local options, logs = self.options, self.logs
  local machine = self.world:machine {
    name = "worker-" .. place,
    env = options.env,
    log = function(line)
      logs[#logs + 1] = json.decode(line)
    end,
  }
  for name, stub in pairs(options.bindings) do
    machine.host[name] = stub:binding(machine)
  end
  local member = { place = place, machine = machine } --[[@as any]]
  self.members[place], self.machines[machine] = member, true
  machine.loop:spawn(function()
    local ok, err = pcall(function()
      local globals = { os = virtual_os(machine.host) }
      local worker =
        Worker.new(machine.loop, { app = options.app, roles = options.roles, log_format = "json", globals = globals })
      member.worker = worker
      if options.observer then
        worker.events:subscribe("kit", listeners_for(member, options.observer))
      end
      worker:connect()
      if options.connected then
        options.connected(member)
      end
      worker:start()
    end)
    member.started = ok
    if not ok then
      self:kill()
      self.world:after(0, function()
        error(err, 0)
      end)
    end
  end)
  return member
end

---Puts another app in place of the files: workers load it when they next reload or start.
---@param app string|table
function Fleet:deploy(app)
  self.options.app = app
  for _, member in ipairs(self.members) do
    if member.worker then
      member.worker.options.app = app
    end
  end
end

---Kills a worker, and starts another in its place as a supervisor would.
---@param member moonpost.testing.Member
function Fleet:crash(member)
  member.machine:kill()
  self:start(member.place)
end

function Fleet:kill()
  for _, member in ipairs(self.members) do
    member.machine:kill()
  end
end

---Runs the world until every worker has started, and then for up to `seconds` until they all work.
---@param seconds number
function Fleet:await(seconds)
  for _, member in ipairs(self.members) do
    self.world:advance(PATIENCE_SECONDS, function()
      return member.started or not member.machine.alive
    end)
  end
  self.world:advance(self.options.roles[1] and seconds or 0, function()
    for _, member in ipairs(self.members) do
      if not (member.started and member.worker:ready()) then
        return false
      end
    end
    return true
  end)
end

---Runs a function as a task of one worker, and the world until the function returns. What it raises is raised here.
---@param place integer
---@param fn fun(worker: moonpost.Worker): any
---@return any ...
function Fleet:call(place, fn)
  self.world:advance(PATIENCE_SECONDS, function()
    return self.members[place].started
  end)
  local member, outcome = self.members[place], nil
  member.machine.loop:spawn(function()
    outcome = table.pack(pcall(fn, member.worker))
  end)
  self.world:advance(PATIENCE_SECONDS, function()
    return outcome or not member.machine.alive
  end, true)
  if not outcome and member.machine.alive then
    errors.raise("timeout", "the call is still waiting after a day of virtual time")
  elseif not outcome then
    errors.raise("crashed", "the worker crashed before the call returned")
  end
  ---@cast outcome table
  if not outcome[1] then
    error(outcome[2], 0)
  end
  return table.unpack(outcome, 2, outcome.n)
end

return Fleet
