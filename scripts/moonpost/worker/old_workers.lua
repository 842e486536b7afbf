-- Refuses what a live worker of 0.1.0 would undo.

local Batch = require "moonpost.async.batch"
local errors = require "moonpost.errors"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local REDIS_SECONDS, RECHECK_SECONDS = 2, 5

local old_workers = {}

---While Redis is away there is nobody to ask.
---@param control moonpost.Control
---@param now number
---@return table<string, string> workers For each consumer that such a worker runs, its id.
local function find(control, now)
  local found, answered, reports = {}, pcall(control.workers, control, now + REDIS_SECONDS)
  for _, report in ipairs(answered and reports or {}) do
    for name in pairs(not report.declares and report.consumers or {}) do
      found[name] = report.id
    end
  end
  return found
end

---@param consumer string
---@param feature string
---@param id? string
---@return moonpost.Error?
local function refusal(consumer, feature, id)
  local message = "consumers.%s: `%s` cannot work while %s runs Moonpost 0.1 (upgrade or stop it first)"
  return id and errors.new("refused", message:format(consumer, feature, id))
end

---Such a worker would read the consumer's queue too, and know nothing of its lines or its waits.
---@param control moonpost.Control
---@param app moonpost.AppSpec
---@param now number
---@return moonpost.Error?
function old_workers.refusal(control, app, now)
  local found
  for _, name in ipairs(text.keys(app.consumers)) do
    local spec = app.consumers[name]
    local feature = spec.ordered and "ordered" or spec.per_key and "per_key" or spec.awaits and "awaits"
    found = found or feature and find(control, now)
    if feature and found[name] then
      return refusal(name, feature, found[name])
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

---For what a handler asks for as it runs.
---@param control moonpost.Control
---@param loop moonpost.Loop
---@return fun(consumer: string, feature: string): moonpost.Error? refusal It may wait.
function old_workers.watch(control, loop)
  local found, known_until = nil, 0
  return function(consumer, feature)
    if not found or loop.now() >= known_until then
      known_until = loop.now() + RECHECK_SECONDS
      found = find(control, loop.now())
    end
    return refusal(consumer, feature, found[consumer])
  end
end

return old_workers
