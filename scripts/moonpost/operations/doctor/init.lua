-- Looks for what would keep an app from working, or weaken its promises, and says how to mend each.

local Findings = require "moonpost.operations.doctor.findings"
local app = require "moonpost.app"
local broker = require "moonpost.operations.doctor.broker"
local outside = require "moonpost.operations.doctor.outside"
local keys = require "moonpost.operations.keys"
local queues = require "moonpost.operations.doctor.queues"
local redis = require "moonpost.operations.doctor.redis"
local status = require "moonpost.operations.status"
local text = require "moonpost.text"

local STALE_OUTBOX_SECONDS = 60

local doctor = {}

---@param spec moonpost.AppSpec
---@return [string, any, string][] roles Each with whether the app needs it, and what goes wrong without it.
local function needs(spec)
  return {
    { "consumer", next(spec.consumers) or next(spec.timers), "no handler or timer runs" },
    { "scanner", true, "retries of sends, delayed sends and what a dead producer left stay in the outbox" },
    { "failed", true, "failures stay in the failed queue, where `moonpost failed` does not see them" },
    { "checker", spec.checked, "checks are not looked at, so lost messages are not resent" },
    { "producer", spec.checked, "resend commands are not carried out" },
  }
end

---@param webhooks moonpost.WebhookStatus[]
---@param findings moonpost.Findings
local function examine_webhooks(webhooks, findings)
  for _, hook in ipairs(webhooks) do
    local function add(level, message, advice)
      findings:add(level, "webhooks", ("webhook %s %s"):format(hook.name, message), advice)
    end
    if hook.workers == 0 then
      add("warn", "has no worker that listens", "start a worker with MOONPOST_WEBHOOKS=host:port")
    elseif hook.accepted == 0 and hook.rejected + hook.error > 0 then
      local message = ("has verified none of %d requests"):format(hook.rejected + hook.error)
      add("warn", message, "check its secret, and look for errors of `verify` in the log")
    else
      add("ok", "has a worker that listens")
    end
  end
end

---@param worker moonpost.Worker
---@param findings moonpost.Findings
local function examine_workers(worker, findings)
  local reports, running, before = worker.control:workers(worker:deadline()), {}, #findings
  for _, report in ipairs(reports) do
    for _, role in ipairs(report.roles) do
      running[role] = true
    end
  end
  for _, need in ipairs(needs(worker.app)) do
    if need[2] and not running[need[1]] then
      local message = ("no worker runs the %s role, so %s"):format(need[1], need[3])
      findings:add("warn", "roles", message, ("start `moonpost run`, or add %s to a worker's --roles"):format(need[1]))
    end
  end
  if #findings == before then
    findings:add("ok", "roles", "every role that the app needs has a worker")
  end
  examine_webhooks(status.webhooks(worker.app, reports), findings)
  queues.examine(worker.topology, worker.inventory:read(worker:deadline()) or {}, reports, findings)
  for _, name in ipairs(text.keys(worker.control:paused(worker:deadline()))) do
    findings:add("note", "paused", ("consumer %s is paused"):format(name), "run `moonpost resume " .. name .. "`")
  end
end

---@param worker moonpost.Worker
---@param findings moonpost.Findings
---@return table<string, true> returned The routes whose failures show that no queue takes them.
local function examine_ledger(worker, findings)
  local counts, returned = worker.control:counts(worker:deadline()), {}
  if counts.outbox > 0 and worker.host.time() - (counts.outbox_since or math.huge) > STALE_OUTBOX_SECONDS then
    local message = ("%d messages wait in the outbox, one of them for over a minute"):format(counts.outbox)
    findings:add("warn", "outbox", message, "check that RabbitMQ takes publishes and that a scanner runs")
  end
  if counts.failed > 0 then
    findings:add(
      "note",
      "failures",
      ("%d messages are in the failed store"):format(counts.failed),
      "see `moonpost failed list`"
    )
  end
  if counts.resent > 0 then
    local message = ("%d failed ids were sent again, and do not run until they are replayed"):format(counts.resent)
    findings:add("warn", "failures", message, "run `moonpost failed replay ID`, which uses a new body if one came")
  end
  for _, name in ipairs(text.keys(counts.consumers)) do
    local missing = counts.consumers[name].missing or 0
    if missing > 0 then
      local message = ("%d retries of consumer %s never came back from the broker"):format(missing, name)
      findings:add("warn", "lost", message, "send the ids in the log again, and find what purged or dropped them")
    end
  end
  for _, cause in ipairs(worker.failures:causes(worker:deadline())) do
    returned[cause.owner] = returned[cause.owner]
      or (cause.stage == "publish" and cause.error:find "no queue is bound" and true)
  end
  return returned
end

---AMQP cannot list bindings, so this goes by app.lua and by the sends that have come back.
---@param worker moonpost.Worker
---@param findings moonpost.Findings
---@param returned table<string, true>
local function examine_routes(worker, findings, returned)
  for _, name in ipairs(text.keys(worker.app.routes)) do
    local route = worker.app.routes[name]
    local advice = ('bind a consumer to exchange "%s" with "%s"'):format(route.exchange, route.routing_key)
    if returned[name] then
      local message = ("sends on route %s have failed because nothing was bound to it"):format(name)
      findings:add("fail", "routes", message, advice .. ", then replay them")
    elseif not app.audience(worker.app, route)[1] then
      local message = ("no consumer of this app is bound to route %s"):format(name)
      findings:add("warn", "routes", message, advice .. ", unless another app has a queue for it")
    end
  end
end

---@param worker moonpost.Worker
---@return moonpost.Finding[]
function doctor.examine(worker)
  local findings, returned = Findings.new(), {}
  findings:add("ok", "app", ("app %s loads"):format(worker.app.name))
  broker.examine(worker, findings)
  if redis.examine(worker, findings) then
    examine_workers(worker, findings)
    returned = examine_ledger(worker, findings)
    keys.troubles(function(level, check, _, message, advice)
      findings:add(level, check, message, advice)
    end, status.read(worker, 10, "it is not asked"))
  end
  examine_routes(worker, findings, returned)
  outside.examine(worker, findings)
  return table.move(findings, 1, #findings, 1, {})
end

return doctor
