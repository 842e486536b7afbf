-- Asks all of an app's workers for something through Redis, and waits until each has answered or is gone.

local errors = require "moonpost.errors"
local old_workers = require "moonpost.worker.old_workers"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local LOOK_SECONDS, NEWS_SECONDS, RELOAD_SECONDS, TESTED_RELOAD_SECONDS = 0.1, 10, 60, 360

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
---@field release? string Moonpost 0.1 does not say.
---@field error? string

---@param report moonpost.WorkerReport
---@param err? string
---@return moonpost.ReloadAnswer
function fleet.answer(report, err)
  return { worker = report.id, ok = not err, generation = report.generation, release = report.release, error = err }
end

---@param test? boolean
---@return number seconds That a worker gets for a load.
function fleet.reload_seconds(test)
  return test and TESTED_RELOAD_SECONDS or RELOAD_SECONDS
end

---@param worker moonpost.Worker
---@param request moonpost.ReloadRequest One that is in Redis.
---@param asked table<string, any> The workers that were live then.
---@return moonpost.ReloadAnswer[]
---@return string[] silent Those that stopped reporting before they answered: frozen, or gone.
function fleet.await_answers(worker, request, asked)
  -- Workers answer only the newest request, and a load for a later one answers ours too.
  local ours_or_later, answers, silent = { [request.token] = true }, {}, {}
  local function answered(report)
    local seen = report.reload
    if seen and seen.done and not ours_or_later[seen.token] then
      ours_or_later[(worker.control:reload_request(worker:deadline()) or request).token] = true
    end
    return seen and seen.done and ours_or_later[seen.token]
  end
  for id in pairs(asked) do
    silent[id] = true
  end
  for index, report in ipairs(await(worker, fleet.reload_seconds(request.test), answered)) do
    local err = not answered(report) and "it did not answer in time" or report.reload.error
    local other = request.release and request.release ~= report.release
    answers[index] = fleet.answer(report, err or (other and "it has started or reloaded meanwhile" or nil))
    silent[report.id] = nil
  end
  return answers, text.keys(silent)
end

---@param worker moonpost.Worker
---@param request moonpost.ReloadRequest
---@param reports moonpost.WorkerReport[]
---@return moonpost.ReloadAnswer[]
---@return string[] silent
local function ask(worker, request, reports)
  local asked = {}
  for _, report in ipairs(reports) do
    asked[report.id] = true
  end
  worker.control:request_reload(request, worker:deadline())
  return fleet.await_answers(worker, request, asked)
end

---@param worker moonpost.Worker
---@param test? boolean Each worker runs the app's specs first.
---@return moonpost.ReloadAnswer[]
---@return string[] silent The workers that stopped reporting before they answered: frozen, or gone.
function fleet.reload(worker, test)
  local reports = worker.control:workers(worker:deadline())
  if not reports[1] then
    return {}, {}
  end
  return ask(worker, { token = worker:uuid(), test = test }, reports)
end

---Raises unless there are workers, and all of them know releases.
---@param worker moonpost.Worker
---@param what string
---@return moonpost.WorkerReport[]
function fleet.release_workers(worker, what)
  local reports = worker.control:workers(worker:deadline())
  if not reports[1] then
    errors.raise("missing", "no worker of app %s is running", worker.app.name)
  end
  errors.check(nil, old_workers.any(reports, what))
  return reports
end

---@param report moonpost.WorkerReport
---@return string? token Of the canary that it loads or runs.
local function canary_of(report)
  local part = report.canary
  return part and (part.state == "loading" or part.state == "running") and part.token or nil
end

---@param worker moonpost.Worker
---@param token string
---@return moonpost.WorkerReport[]
function fleet.await_no_canary(worker, token)
  return await(worker, NEWS_SECONDS, function(report)
    return canary_of(report) ~= token
  end)
end

---@param worker moonpost.Worker
---@param before moonpost.WorkerReport[]
---@param token string
---@return moonpost.ReloadAnswer[]
local function drop_canary(worker, before, token)
  local answers, releases = {}, {}
  for _, report in ipairs(before) do
    releases[report.id] = report.release
  end
  worker.control:canary("drop", nil, 0, nil, worker:deadline())
  for index, report in ipairs(fleet.await_no_canary(worker, token)) do
    local promoted = report.release ~= (releases[report.id] or report.release)
    answers[index] = fleet.answer(report, promoted and "the canary was promoted first (roll back again)" or nil)
  end
  return answers
end

---The release before is the one that was replaced last. It is named here, so that a worker which has refused the last
---reload does not go back one too far. During a canary it is the one that still runs.
---@param worker moonpost.Worker
---@return moonpost.ReloadAnswer[]
---@return string[] silent
---@return boolean? of_canary
function fleet.rollback(worker)
  local reports, target = fleet.release_workers(worker, "a rollback"), nil
  for _, report in ipairs(reports) do
    local token, previous = canary_of(report), report.previous
    if token then
      return drop_canary(worker, reports, token), {}, true
    end
    target = previous and (not target or previous.replaced_at > target.replaced_at) and previous or target
  end
  if target then
    return ask(worker, { token = worker:uuid(), release = target.release, rollback = true }, reports)
  end
  local answers = {}
  for index, report in ipairs(reports) do
    local reason = "it has no earlier release, since it has not reloaded after its start or its last rollback (put "
      .. "the old files in place, and reload)"
    answers[index] = fleet.answer(report, reason)
  end
  return answers, {}
end

---Once this has returned, no worker starts another of a paused consumer's messages.
---@param worker moonpost.Worker
---@param name string
---@param paused boolean
function fleet.pause(worker, name, paused)
  worker.control:pause(name, paused, worker:deadline())
  await(worker, NEWS_SECONDS, function(report)
    local consumer = report.consumers[name]
    return not consumer or (consumer.waiting == "paused") == paused
  end)
end

return fleet
