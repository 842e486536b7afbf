-- An operator's commands in a virtual world. Each runs on a machine of its own, so it outlives the workers' crashes.

local Worker = require "moonpost.worker"

local operator = {}

---@class moonpost.testing.Command
---@field machine moonpost.testing.Machine
---@field ended? boolean
---@field result? any
---@field err? any What it raised.

---Starts a command, which goes on as the world runs.
---@param world moonpost.testing.World
---@param fleet moonpost.testing.Fleet
---@param name string The app's.
---@param fn fun(worker: moonpost.Worker): any
---@return moonpost.testing.Command
function operator.start(world, fleet, name, fn)
  local machine = world:machine { name = "operator", env = fleet.options.env, log = function() end }
  local command = { machine = machine }
  machine.loop:spawn(function()
    local worker = Worker.new(machine.loop, { app = { name = name }, server_timeout = 5 }):connect()
    worker.ledger:keep_to_control()
    local ok, result = pcall(fn, worker)
    command.ended, command.result, command.err = true, ok and result or nil, not ok and result or nil
    world:after(0, machine.kill, machine)
  end)
  return command
end

return operator
