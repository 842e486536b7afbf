-- Runs a canary: orders it through Redis, sums the workers' counts, and then promotes or drops it everywhere.
--
-- The order lapses unless it is renewed, so whatever happens to this process or to Redis, the old code stays. Only
-- the one script that promotes changes that.

local errors = require "moonpost.errors"
local fleet = require "moonpost.operations.fleet"
local old_workers = require "moonpost.worker.old_workers"
local task = require "moonpost.async.task"
local text = require "moonpost.text"
local verdict = require "moonpost.operations.verdict"

local LOOK_SECONDS, LASTS_SECONDS = 0.25, 6
local ENDED = "a reload or a rollback has ended it, or its order has lapsed in Redis"

---@class moonpost.CanaryOptions
---@field share number
---@field seconds number
---@field test? boolean
---@field least? integer Attempts that each side needs, in place of the usual number.
---@field on_look? fun(summary: moonpost.CanarySummary)
---@field interrupted? fun(): boolean

---@class moonpost.CanaryResult
---@field outcome "promoted"|"dropped"
---@field reason? string Why it was dropped.
---@field summary? moonpost.CanarySummary Absent if no worker has run it.
---@field workers moonpost.ReloadAnswer[] What each runs in the end. It is not `ok` if that is against the outcome.
---@field silent string[] Workers that fell silent before they answered the promotion.

---@class moonpost.CanaryRun
---@field package worker moonpost.Worker
---@field package options moonpost.CanaryOptions
---@field package order moonpost.CanaryOrder
---@field package members table<string, boolean> The workers that take part, and whether each has the consumer role.
---@field package fate string What becomes of it if the command ends now.
---@field package summary? moonpost.CanarySummary
local Run = {}
Run.__index = Run

local canary = {}

---@type moonpost.Check
function canary.share(value, path)
  local percent = type(value) == "string" and tonumber(value:match "^([%d.]+) ?%%$")
  if not percent or percent < 0.1 or percent > 99 then
    errors.raise("usage", "%s: %s is not a share from 0.1%% to 99%% (try 10%%)", path, text.quote(value))
  end
  return percent / 100
end

---@package
---@param action "start"|"hold"|"promote"|"drop"
---@param request? moonpost.ReloadRequest
---@return boolean ours
function Run:write(action, request)
  return self.worker.control:canary(action, self.order, LASTS_SECONDS, request, self.worker:deadline())
end

---@param report moonpost.WorkerReport
---@return boolean
local function consumes(report)
  return table.concat(report.roles, " "):find "%f[%a]consumer%f[%A]" ~= nil
end

---A process without the consumer role, such as a script that sends, may end or freeze: that says nothing
---of the new code.
---@package
---@param reports moonpost.WorkerReport[]
---@return table<string, moonpost.CanaryReport|false> parts By member; false for one that has yet to hear the order.
---@return string? obstacle
function Run:parts(reports)
  local parts, release = {}, nil
  for _, report in ipairs(reports) do
    local part = report.canary and report.canary.token == self.order.token and report.canary or false
    local excused = part and part.reason and part.release and not consumes(report)
    if (part or self.members[report.id] ~= nil) and not excused then
      self.members[report.id], parts[report.id] = consumes(report), part
    end
  end
  for _, id in ipairs(text.keys(self.members)) do
    local part = parts[id]
    if part == nil and not self.members[id] then
      self.members[id] = nil
    elseif part == nil then
      return parts, ("worker %s has stopped, died or frozen, and the new code may be the cause"):format(id)
    elseif part and part.reason then
      return parts, ("worker %s %s: %s"):format(id, part.release and "has dropped it" or "refused it", part.reason)
    elseif part and part.release and part.release ~= (release or part.release) then
      local message = "the workers have different files: %s has loaded release %s, and another %s"
      return parts, message:format(id, part.release, release)
    end
    release = release or (part and part.release or nil)
  end
  local old = old_workers.any(reports, "a canary")
  return parts, old and old.message
end

---Renews the order and looks at the workers, until `done` holds.
---@package
---@param done fun(parts: table<string, moonpost.CanaryReport|false>): any
---@return string? reason To drop the canary.
function Run:watch(done)
  local worker, options = self.worker, self.options
  while true do
    if options.interrupted and options.interrupted() then
      return "the command was interrupted"
    elseif not self:write "hold" then
      return ENDED
    end
    local reports = worker.control:workers(worker:deadline())
    local parts, obstacle = self:parts(reports)
    self.summary = verdict.summary(reports, self.order.token) or self.summary
    if self.summary and options.on_look then
      options.on_look(self.summary)
    end
    obstacle = self.summary and verdict.worse(self.summary) or obstacle
    if obstacle or done(parts) then
      return obstacle
    end
    task.sleep(LOOK_SECONDS)
  end
end

---@param parts table<string, moonpost.CanaryReport|false>
---@param test fun(part: moonpost.CanaryReport, id: string): boolean
---@return string? id A worker for which it does not hold.
local function lagging(parts, test)
  for _, id in ipairs(text.keys(parts)) do
    if not (parts[id] and test(parts[id], id)) then
      return id
    end
  end
end

---@package
---@return string? reason Why it must not be promoted.
function Run:try()
  local loop, options, beats, late = self.worker.loop, self.options, {}, nil
  local deadline = loop.now() + fleet.reload_seconds(options.test)
  local reason = self:watch(function(parts)
    late = lagging(parts, function(part)
      return part.state == "running"
    end)
    return not late or loop.now() > deadline
  end) or (late and ("worker %s did not answer in time"):format(late))
  deadline = loop.now() + options.seconds
  -- A dead worker's report stays for a few seconds, so each must be seen to live after the end.
  return reason
    or self:watch(function(parts)
      return loop.now() >= deadline
        and not lagging(parts, function(_, id)
          for other, part in pairs(parts) do
            beats[other] = beats[other] or (part and part.beats)
          end
          return parts[id].beats > beats[id]
        end)
    end)
    or (not self.summary and "no worker is left to run it")
    or verdict.too_few(self.summary, options.least)
end

---Ends the order, and waits until no worker runs the canary.
---@package
---@return moonpost.ReloadAnswer[]
function Run:drop()
  local answers, summary = {}, self.summary
  self:write "drop"
  for index, report in ipairs(fleet.await_no_canary(self.worker, self.order.token)) do
    local runs_it = summary and report.release == summary.new.release and report.release ~= summary.old.release
    answers[index] = fleet.answer(report, runs_it and "it has loaded the new files by itself" or nil)
  end
  return answers
end

---@package
---@return moonpost.CanaryResult
function Run:conclude()
  local worker, reason = self.worker, self:try()
  local summary = self.summary
  if summary and not reason then
    local request = { token = worker:uuid(), release = summary.new.release }
    local before = self.fate
    self.fate = "the canary may or may not have been promoted (see `moonpost status`)"
    if self:write("promote", request) then
      self.fate = "the canary is promoted, and each worker follows when it reaches Redis"
      local answers, silent = fleet.await_answers(worker, request, self.members)
      self:write "drop"
      return { outcome = "promoted", summary = summary, workers = answers, silent = silent }
    end
    reason, self.fate = ENDED, before
  end
  return { outcome = "dropped", reason = reason, summary = summary, workers = self:drop(), silent = {} }
end

---Raises if it cannot begin, or if Redis stays away.
---@param worker moonpost.Worker
---@param options moonpost.CanaryOptions
---@return moonpost.CanaryResult
function canary.run(worker, options)
  local order = { token = worker:uuid(), share = options.share, seconds = options.seconds, test = options.test }
  local self = setmetatable({ worker = worker, options = options, order = order, members = {} }, Run)
  self.fate = "the workers drop the canary by themselves"
  for _, report in ipairs(fleet.release_workers(worker, "a canary")) do
    self.members[report.id] = consumes(report)
  end
  if not self:write "start" then
    errors.raise("refused", "another canary is under way (wait for it, or end it with `moonpost rollback`)")
  end
  local ok, result = pcall(self.conclude, self) ---@type boolean, any
  if not ok and errors.is(result) then
    errors.raise(result.code, "%s\n%s", result, self.fate)
  end
  return ok and result or error(result, 0)
end

return canary
