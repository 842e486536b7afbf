-- What an operator can see of the app's timers, and ask of them.

local Schedules = require "moonpost.timers.schedules"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local LOOK_SECONDS, START_SECONDS = 0.05, 5

---@class moonpost.TimerStatus
---@field name string
---@field schedule string
---@field paused boolean
---@field asked boolean A run was asked for, and no worker has begun it.
---@field next_at? number Unix seconds. Absent while it is paused.

local timers = {}

---@param worker moonpost.Worker
---@param deadline number
---@return moonpost.TimerStatus[]
function timers.list(worker, deadline)
  local found, specs, control = json.array {}, worker.app.timers, worker.control
  local paused = next(specs) and control:timers("paused", deadline) or {}
  local asked = next(specs) and control:timers("asked", deadline) or {}
  for index, name in ipairs(text.keys(specs)) do
    local spec = specs[name]
    local tick = Schedules.tick_after(spec, math.floor(worker.host.time() * 1000))
    found[index] = {
      name = name,
      schedule = spec.cron or ("every " .. duration.format(spec.every)),
      paused = paused[name] == true,
      asked = asked[name] == true,
      next_at = not paused[name] and tick < math.huge and tick / 1000 or nil,
    }
  end
  return found
end

---Asks for one run, also of a paused timer, and waits a few seconds for a worker to begin it.
---@param worker moonpost.Worker
---@param name string
---@return boolean started If not, a worker begins it once the timer's present run has ended there.
function timers.run(worker, name)
  local control, able = worker.control, false
  for _, report in ipairs(control:workers(worker:deadline())) do
    for _, role in ipairs(report.declares and report.roles or {}) do
      able = able or role == "consumer"
    end
  end
  if not able then
    errors.raise("unavailable", "no worker could run timer %s (start one with the consumer role)", text.quote(name))
  end
  control:mark_timer("asked", name, true, worker:deadline())
  local deadline = worker.loop.now() + START_SECONDS
  while control:timers("asked", worker:deadline())[name] do
    if worker.loop.now() > deadline then
      return false
    end
    task.sleep(LOOK_SECONDS)
  end
  return true
end

return timers
