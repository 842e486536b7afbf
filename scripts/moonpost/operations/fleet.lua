-- Asks all of an app's workers for something through Redis, and waits until each has answered or is gone.

local task = require "moonpost.async.task"
local text = require "moonpost.text"

local LOOK_SECONDS, PAUSE_SECONDS, RELOAD_SECONDS, TESTED_RELOAD_SECONDS = 0.1, 10, 60, 360

local fleet = {}

---@param worker moonpost.Worker
---@param seconds number
---@param answered fun(report: moonpost.WorkerReport): any
---@return moonpost.WorkerReport[] reports The last that were seen.
local function await(worker, seconds, answered)
  local deadline = worker.loop.now() + seconds
  while true do
    local reports, all = worker.control:workers(worker:deadline()), true
    for _, report in ipairs(reports) do
      all = all and answered(report)
    end
    if all or worker.loop.now() > deadline then
      return reports
    end
    task.sleep(LOOK_SECONDS)
  end
end

---@class moonpost.ReloadAnswer
---@field worker string
---@field ok boolean
---@field generation integer
---@field error? string

---@param worker moonpost.Worker
---@param test? boolean Each worker runs the app's specs first.
---@return moonpost.ReloadAnswer[]
---@return string[] silent The workers that stopped reporting before they answered: frozen, or gone.
function fleet.reload(worker, test)
  local token, answers, silent = worker:uuid(), {}, {}
  for _, report in ipairs(worker.control:workers(worker:deadline())) do
    silent[report.id] = true
  end
  if not next(silent) then
    return answers, {}
  end
  -- Workers answer only the newest request, and a load for a later one answers ours too.
  local ours_or_later = { [token] = true }
  local function answered(report)
    local seen = report.reload
    if seen and seen.done and not ours_or_later[seen.token] then
      ours_or_later[(worker.control:reload_request(worker:deadline()) or {}).token or token] = true
    end
    return seen and seen.done and ours_or_later[seen.token]
  end
  worker.control:request_reload({ token = token, test = test }, worker:deadline())
  for index, report in ipairs(await(worker, test and TESTED_RELOAD_SECONDS or RELOAD_SECONDS, answered)) do
    local err = not answered(report) and "it did not answer in time" or report.reload.error
    answers[index] = { worker = report.id, ok = not err, generation = report.generation, error = err }
    silent[report.id] = nil
  end
  return answers, text.keys(silent)
end

---Once this has returned, no worker starts another of a paused consumer's messages.
---@param worker moonpost.Worker
---@param name string
---@param paused boolean
function fleet.pause(worker, name, paused)
  worker.control:pause(name, paused, worker:deadline())
  await(worker, PAUSE_SECONDS, function(report)
    local consumer = report.consumers[name]
    return not consumer or (consumer.waiting == "paused") == paused
  end)
end

return fleet
