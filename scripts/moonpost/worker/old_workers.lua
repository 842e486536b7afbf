-- Refuses what a live worker of 0.1.0 would undo.

local errors = require "moonpost.errors"
local text = require "moonpost.text"

local REDIS_SECONDS = 2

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

return old_workers
