-- The faults `canary` and `rollback`: an operator runs the real commands, on a machine of its own.

local canary = require "moonpost.operations.canary"
local errors = require "moonpost.errors"
local fleet = require "moonpost.operations.fleet"
local operator = require "moonpost.testing.operator"
local task = require "moonpost.async.task"

-- Workers hear of a command this often in place of every second, so that it lands within a short workload.
local NEWS_SECONDS = 0.1
-- Longer than a worker waits before it cleans up after an earlier version.
local CLEANUP_SECONDS = 7

local releases = {}

---@param faults moonpost.simulation.Faults
---@param name string
local function count(faults, name)
  faults.struck[name] = (faults.struck[name] or 0) + 1
end

---Puts the next version's files in place, and runs a command. The first files are put back unless it returns true.
---@param faults moonpost.simulation.Faults
---@param fn fun(worker: moonpost.Worker): boolean?
---@return moonpost.testing.Command
local function operate(faults, fn)
  local run = faults.run
  faults.deployed = true
  run.fleet:deploy(run.next_app or run.first_app)
  local command = operator.start(run.world, run.fleet, run.app.name, fn)
  local function look()
    for _, member in ipairs(run.fleet.members) do
      if member.started and faults.random:chance(0.8) then
        member.worker.presence:refresh()
      end
    end
    if command.machine.alive then
      return faults:last(NEWS_SECONDS, look)
    elseif command.err and not errors.is(command.err) then
      run:fail("no worker breaks down", tostring(command.err))
    elseif not command.result then
      run.fleet:deploy(run.first_app)
    end
    faults:attend(CLEANUP_SECONDS)
  end
  faults:last(0.001, look)
  return command
end

---The command promotes it on however few attempts, since a workload is small.
---@param faults moonpost.simulation.Faults
function releases.canary(faults)
  local random, run = faults.random, faults.run
  local options, spoiled = { share = random:pick { 0.5, 0.9 }, seconds = faults:span(), least = 0 }, random:chance(0.6)
  faults:say("an operator starts a %s canary for %.3fs", spoiled and "faulty" or "sound", options.seconds)
  run:spoil_canaries(spoiled and random or nil)
  local command = operate(faults, function(worker)
    local result = canary.run(worker, options)
    faults:say("the canary is %s%s", result.outcome, result.reason and ": " .. result.reason or "")
    count(faults, result.outcome)
    return result.outcome == "promoted"
  end)
  if random:chance(0.2) then
    faults:last(faults:span(), function()
      faults:say "the canary's command is killed"
      command.machine:kill()
    end)
  end
end

---If no release or canary has come before it, a reload does.
---@param faults moonpost.simulation.Faults
function releases.rollback(faults)
  local seconds, deployed = faults:span(), faults.deployed
  operate(faults, function(worker)
    if not deployed then
      faults:say "an operator reloads every worker"
      fleet.reload(worker)
    end
    task.sleep(seconds / 4)
    faults:say "an operator rolls back"
    local answers, _, of_canary = fleet.rollback(worker)
    if answers[1] and answers[1].ok and not of_canary then
      count(faults, "rolled_back")
    end
  end)
end

return releases
