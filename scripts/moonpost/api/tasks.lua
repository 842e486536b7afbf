-- `moonpost.spawn`, `moonpost.sleep` and `moonpost.timer`. Tasks and timers end with the generation that made them.

local Condition = require "moonpost.async.condition"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local guard = require "moonpost.app.guard"
local schema = require "moonpost.app.schema"
local task = require "moonpost.async.task"

local DEFAULT_CPU = 1

---@class moonpost.Handle
---@field private scope moonpost.Scope
---@field private ended moonpost.Condition
---@field private results? table
---@field private fault? moonpost.Fault
local Handle = {}
Handle.__index = Handle

local tasks = { timer = {} }

---@param value any
---@param what string
---@return number
local function seconds_of(value, what)
  local seconds, reason = duration.parse(value)
  return seconds or errors.raise("invalid", "%s: %s", what, reason)
end

---Waits until the task has ended.
---@param timeout? moonpost.Duration Raises an error of code "timeout" after this long; the task goes on.
---@return any ... What it returned. If it raised, so does this.
function Handle:join(timeout)
  if not (self.results or self.fault) and not self.ended:wait(timeout and seconds_of(timeout, "join")) then
    errors.raise("timeout", "the task did not end within %s", timeout)
  elseif self.fault then
    error(self.fault.value, 0)
  end
  return table.unpack(self.results, 1, self.results.n)
end

---Stops the task at its present wait. Does nothing if it has ended.
function Handle:cancel()
  if not (self.results or self.fault) then
    guard.stop(self.scope, errors.new("cancelled", "the task was cancelled"))
  end
end

---@package
---@param fn fun(): table
function Handle:run(fn)
  local scope = self.scope
  local ok, result = false, scope.stopped and faults.fault(scope.stopped)
  if not scope.stopped then
    ok, result = guard.call(scope, fn)
  end
  self.results, self.fault = ok and result or nil, not ok and result or nil
  local joined = self.ended:notify()
  self.ended:notify_all()
  if not (ok or joined or scope.stopped and scope.stopped.code ~= "cpu") then
    scope.worker.log:error("a task failed: " .. result.text)
  end
end

---Runs a function as a task of its own.
---@param fn function
---@param ... any Its arguments.
---@return moonpost.Handle
function tasks.spawn(fn, ...)
  schema.callable(fn, "moonpost.spawn")
  local parent, arguments = guard.scope(), table.pack(...)
  local generation = parent.generation
  ---@type moonpost.Scope
  local scope = {
    worker = parent.worker,
    generation = generation,
    cpu = generation.app and generation.app.limits.cpu or DEFAULT_CPU,
    share = parent.share,
    attempt = parent.attempt,
    handling = parent.handling or parent.attempt ~= nil,
    pinned = parent.pinned,
    traceparent = parent.traceparent,
    step_key = parent.step_key,
    staging = parent.staging,
  }
  local handle = setmetatable({ scope = scope, ended = Condition.new() }, Handle)
  generation:own(scope, function()
    handle:run(function()
      return table.pack(fn(table.unpack(arguments, 1, arguments.n)))
    end)
    parent.uncertain = parent.uncertain or scope.uncertain
    parent.server_error = parent.server_error or scope.server_error
  end)
  return handle
end

---Waits, and lets everything else run meanwhile.
---@param how_long moonpost.Duration
function tasks.sleep(how_long)
  task.sleep(seconds_of(how_long, "moonpost.sleep"))
end

---Calls a function once after a while, in this process only.
---@param delay moonpost.Duration
---@param fn fun()
---@return moonpost.Handle
function tasks.timer.after(delay, fn)
  local seconds = seconds_of(delay, "moonpost.timer.after")
  schema.callable(fn, "moonpost.timer.after")
  return tasks.spawn(function()
    task.sleep(seconds)
    return fn()
  end)
end

---Calls a function at intervals, in this process only. An error is logged, and the timer goes on.
---@param interval moonpost.Duration
---@param fn fun()
---@return moonpost.Handle
function tasks.timer.every(interval, fn)
  local seconds, worker = math.max(0.001, seconds_of(interval, "moonpost.timer.every")), guard.scope().worker
  schema.callable(fn, "moonpost.timer.every")
  return tasks.spawn(function()
    local due = worker.loop.now() + seconds
    while true do
      task.sleep(due - worker.loop.now())
      local ok, fault = xpcall(fn, faults.caught)
      if not ok then
        worker.log:error("a timer failed: " .. faults.fault(fault).text)
      end
      due = due + seconds * math.max(1, math.ceil((worker.loop.now() - due) / seconds))
    end
  end)
end

return tasks
