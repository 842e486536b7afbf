-- Refuses what a live worker of 0.1.0 would undo.

local Batch = require "moonpost.async.batch"
local errors = require "moonpost.errors"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local REDIS_SECONDS, RECHECK_SECONDS = 2, 5

local old_workers = {}

---Such a worker would read a keyed consumer's queue too, and run its messages in any order. While Redis is away there
---is nobody to ask.
---@param control moonpost.Control
---@param app moonpost.AppSpec
---@param now number
---@return moonpost.Error?
function old_workers.refusal(control, app, now)
  for _, name in ipairs(text.keys(app.consumers)) do
    local spec = app.consumers[name]
    if spec.keyed then
      local answered, reports = pcall(control.workers, control, now + REDIS_SECONDS)
      for _, report in ipairs(answered and reports or {}) do
        if report.consumers[name] and not report.declares then
          local message = "consumers.%s: `%s` cannot work while %s runs Moonpost 0.1 (upgrade or stop it first)"
          return errors.new("refused", message:format(name, spec.ordered and "ordered" or "per_key", report.id))
        end
      end
    end
  end
end

---@param reports moonpost.WorkerReport[]
---@param what string Such a worker would take no part in it.
---@return moonpost.Error?
function old_workers.any(reports, what)
  for _, report in ipairs(reports) do
    if not report.declares then
      local message = "%s cannot work while %s runs Moonpost 0.1 (upgrade or stop it first)"
      return errors.new("refused", message:format(what, report.id))
    end
  end
end

---The scanner of such a worker would publish an intent from the outbox as a plain message.
---@param loop moonpost.Loop
---@param control moonpost.Control
---@param link moonpost.Link Redis's.
---@return fun(intent: moonpost.Intent): moonpost.Error? refusal Waits, and lets its callers go on in their order.
function old_workers.intent_guard(loop, control, link)
  local reports, asked_at = {}, -math.huge
  local callers = Batch.new(loop, function(waiters)
    if (old_workers.any(reports, "") or loop.now() > asked_at + RECHECK_SECONDS) and not link.trouble then
      local answered, live = pcall(control.workers, control, loop.now() + REDIS_SECONDS)
      reports, asked_at = answered and live or {}, loop.now()
    end
    for _, waiter in ipairs(waiters) do
      task.wake(waiter, reports)
    end
  end)
  return function(intent)
    local feature = intent.cancel and "msg:cancel" or intent.debounce and "`debounce`" or "a send with `key`"
    return old_workers.any(callers:call {}, feature)
  end
end

return old_workers
