-- The state of operators' jobs, in partition 0, so that any worker can report on one or stop it.

local errors = require "moonpost.errors"
local json = require("moonpost.native").json

local MOST_KEPT, SILENT_SECONDS = 50, 15

local jobs = {}

---@param ledger moonpost.Ledger
---@param job moonpost.Job
---@param deadline number
---@return boolean? stop Whether an operator has asked it to stop. Absent if it could not be stored.
---@return moonpost.Error?
function jobs.save(ledger, job, deadline)
  local stop, err = ledger:send(ledger:command("job_save", 0, job.id, assert(json.encode(job)), MOST_KEPT), deadline)
  return stop and stop == 1, err
end

---@param ledger moonpost.Ledger
---@param verb "read"|"stop"
---@param id? string Without it, all that are kept.
---@param deadline number
---@return moonpost.Job[] jobs Newest first.
function jobs.find(ledger, verb, id, deadline)
  local found = json.array {}
  for index, stored in ipairs(errors.check(ledger:send(ledger:command("job_read", 0, verb, id), deadline))) do
    local job = json.decode(stored[1])
    if job.state == "running" and stored[2] > SILENT_SECONDS * 1000 then
      job.state, job.error = "failed", "its worker has fallen silent; what it did not reach is unchanged"
    end
    job.stopping, found[index] = job.state == "running" and stored[3] == 1 or nil, job
  end
  table.sort(found, function(a, b)
    return a.started_at > b.started_at
  end)
  return found
end

return jobs
