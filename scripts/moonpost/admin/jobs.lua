-- Replays or discards many failure records in the background, and tells how far it has come.
--
-- A job runs in one worker, which reports to Redis. Each record changes in one script, so a job that is cut short loses
-- nothing.

local Condition = require "moonpost.async.condition"
local Selection = require "moonpost.admin.selection"
local errors = require "moonpost.errors"
local failed_store = require "moonpost.operations.failures"
local json = require("moonpost.native").json
local reply = require "moonpost.admin.reply"
local stored = require "moonpost.ledger.jobs"
local text = require "moonpost.text"

local AT_ONCE, PAGE, MOST_RUNNING, MOST_REFUSALS = 50, 200, 4, 100
local REPORT_SECONDS, REDIS_SECONDS = 0.25, 5

---@class moonpost.JobOrder
---@field action? string
---@field step? "happened"|"rerun"
---@field steps? table<string, "happened"|"rerun"> In place of `step`: an answer for each "consumer:step".
---@field refs? string[]
---@field versions? table<string, string> By ref: the version that the operator saw. Another is refused.
---@field all? boolean
---@field cause? string
---@field consumer? string
---@field q? string
---@field before? number Leaves alone what failed after this time.

---@class moonpost.Job
---@field id string
---@field action "replay"|"discard"
---@field state "running"|"finished"|"stopped"|"failed"
---@field total? integer Unknown for a search; for a group, as it stood at the start.
---@field done integer
---@field refused integer
---@field refusals { ref: string, id: string?, error: string }[] The first of them.
---@field started_at number
---@field ended_at? number
---@field error? string
---@field stopping? boolean

---@class moonpost.Jobs
---@field running integer
---@field private worker moonpost.Worker
local Jobs = {}
Jobs.__index = Jobs

---@param worker moonpost.Worker
---@return moonpost.Jobs
function Jobs.new(worker)
  return setmetatable({ worker = worker, running = 0 }, Jobs)
end

---@param order moonpost.JobOrder
local function check(order)
  local filtered = order.cause or order.consumer or order.q
  if order.action ~= "replay" and order.action ~= "discard" then
    errors.raise("invalid", 'action must be "replay" or "discard"')
  elseif order.step and order.step ~= "happened" and order.step ~= "rerun" then
    errors.raise("invalid", 'step must be "happened" or "rerun"')
  elseif order.q == "" or (order.refs and 1 or 0) + (order.all and 1 or 0) + (filtered and 1 or 0) ~= 1 then
    errors.raise("invalid", "say which records in one way: `refs`, `all`, or any of `cause`, `consumer` and `q`")
  elseif order.refs and not order.refs[1] then
    errors.raise("invalid", "refs must be a list that is not empty")
  end
  for name, answer in pairs(order.steps or {}) do
    if type(name) ~= "string" or (answer ~= "happened" and answer ~= "rerun") then
      errors.raise("invalid", 'steps must give "happened" or "rerun" for each "consumer:step"')
    end
  end
  if order.versions and not order.refs then
    errors.raise("invalid", "versions go with `refs`")
  end
  for _, ref in ipairs(order.refs or {}) do
    if type(ref) ~= "string" then
      errors.raise("invalid", "refs: %s is not a record's ref", text.quote(ref))
    elseif order.versions and type(order.versions[ref]) ~= "string" then
      errors.raise("invalid", "versions: there is none for %s", text.quote(ref))
    end
  end
end

---@param worker moonpost.Worker
---@param job moonpost.Job
---@param order moonpost.JobOrder
---@param ref string
---@param record moonpost.FailureRecord?
local function change(worker, job, order, ref, record)
  local changed, err
  if record and order.versions and order.versions[ref] ~= record.version then
    err = errors.new("conflict", ("it has changed meanwhile (its status is now %s)"):format(record.status))
  elseif record and job.action == "replay" then
    local answer = record.uncertain and (order.steps or {})[text.utf8(record.consumer .. ":" .. record.uncertain)]
    changed, err = failed_store.replay(worker, record, answer or order.step)
  elseif record then
    changed, err = failed_store.discard(worker, record)
  end
  if changed then
    job.done = job.done + 1
    return
  end
  job.refused = job.refused + 1
  if job.refused <= MOST_REFUSALS then
    local reason = err and text.utf8(err.message) or "there is no such record"
    job.refusals[job.refused] = { ref = text.clip(ref, 300), id = record and text.utf8(record.id), error = reason }
  end
end

---@param worker moonpost.Worker
---@param order moonpost.JobOrder
---@param selection moonpost.Selection
---@return integer?
local function count(worker, order, selection)
  if order.all then
    return worker.control:counts(worker:deadline()).failed
  end
  for _, group in ipairs(not (order.q or order.consumer) and worker.failures:causes(worker:deadline()) or {}) do
    if group.cause == selection.query.cause then
      return group.count
    end
  end
end

---@param worker moonpost.Worker
---@param job moonpost.Job
---@param order moonpost.JobOrder
---@param selection moonpost.Selection
---@param pool moonpost.Pool
---@return boolean whole False if it was told to stop.
local function work(worker, job, order, selection, pool)
  local function add(ref, record)
    pool:add(function()
      change(worker, job, order, ref, record)
    end, record and job.action == "replay" and record.size or 0)
  end
  if order.refs then
    local seen, refs = {}, {}
    for _, ref in ipairs(order.refs) do
      refs[#refs + 1], seen[ref] = not seen[ref] and ref or nil, true
    end
    job.total = #refs
    for _, ref in ipairs(refs) do
      if job.stopping or worker.stopping then
        return false
      end
      add(ref, worker.failures:get(ref, worker:deadline()))
    end
    return true
  end
  job.total = count(worker, order, selection)
  while not (selection.finished or job.stopping or worker.stopping) do
    for _, record in ipairs(selection:page(PAGE)) do
      add(record.ref, record)
    end
  end
  return selection.finished
end

---Keeps Redis told until it knows how the job ended.
---@param worker moonpost.Worker
---@param job moonpost.Job
---@param ended moonpost.Condition
local function report(worker, job, ended)
  repeat
    if not job.ended_at then
      ended:wait(REPORT_SECONDS)
    end
    local last = job.ended_at
    local stop = stored.save(worker.ledger, job, worker.loop.now() + REDIS_SECONDS)
    job.stopping = not job.ended_at and (job.stopping or stop) or nil
    if last and stop == nil then
      ended:wait(REPORT_SECONDS)
    end
  until last and (stop ~= nil or worker.stopping)
end

---Raises for an order that is wrong. It returns once any worker can tell of the job.
---@param order moonpost.JobOrder
---@return moonpost.Job
function Jobs:start(order)
  check(order)
  local worker, selection = self.worker, Selection.new(self.worker, order --[[@as table]])
  if self.running >= MOST_RUNNING then
    reply.refuse(503, "busy", "%d jobs are running on this worker (wait for one to end)", MOST_RUNNING)
  end
  local job = { id = worker:uuid(), action = order.action, state = "running", done = 0, refused = 0 }
  job.refusals, job.started_at, self.running = json.array {}, worker.host.time(), self.running + 1
  local _, refusal = stored.save(worker.ledger, job, worker.loop.now() + REDIS_SECONDS)
  if refusal then
    self.running = self.running - 1
    error(refusal, 0)
  end
  local ended = Condition.new()
  worker.loop:spawn(function()
    local pool = failed_store.pool(worker, AT_ONCE)
    local walked, whole = pcall(work, worker, job, order, selection, pool)
    local settled, err = pcall(pool.finish, pool)
    job.error = not (walked and settled) and text.utf8(tostring(err or whole)) or nil
    job.state, job.stopping = job.error and "failed" or whole and "finished" or "stopped", nil
    job.ended_at = worker.host.time()
    ended:notify()
    local fields = { action = job.action, state = job.state, done = job.done, refused = job.refused, error = job.error }
    worker.log:info("an operator's job has ended", fields)
  end)
  worker.loop:spawn(function()
    report(worker, job, ended)
    self.running = self.running - 1
  end)
  return job
end

---@return moonpost.Job[] recent Those of every worker, newest first.
function Jobs:list()
  return stored.find(self.worker.ledger, "read", nil, self.worker.loop.now() + REDIS_SECONDS)
end

---@param verb "read"|"stop"
---@param id string
---@return moonpost.Job
function Jobs:get(verb, id)
  return stored.find(self.worker.ledger, verb, id, self.worker.loop.now() + REDIS_SECONDS)[1]
    or errors.raise("missing", "there is no job %s; only the latest are kept, for a day", text.quote(id))
end

return Jobs
