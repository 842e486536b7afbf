-- Looks for what would keep an app from working, or weaken its promises, and says how to mend each.

local Findings = require "moonpost.operations.doctor.findings"
local app = require "moonpost.app"
local broker = require "moonpost.operations.doctor.broker"
local outside = require "moonpost.operations.doctor.outside"
local overview = require "moonpost.operations.status"
local redis = require "moonpost.operations.doctor.redis"
local text = require "moonpost.text"

local REDIS_SECONDS = 10

local doctor = {}

---@param worker moonpost.Worker
---@param findings moonpost.Findings
local function examine_health(worker, findings)
  local seen = overview.read(worker, REDIS_SECONDS, not worker.amqp.connection and "it is not connected" or nil)
  local staffed = seen.workers_known
  for _, trouble in ipairs(seen.health.troubles) do
    staffed = staffed and trouble.check ~= "roles"
    -- Why there is no connection to RabbitMQ has been told already, and in more detail.
    if worker.amqp.connection or trouble.message ~= seen.servers.rabbitmq.error then
      findings:add(trouble.level, trouble.check, trouble.message, trouble.advice)
    end
  end
  if staffed then
    findings:add("ok", "roles", "every role that the app needs has a worker")
  end
  for _, report in ipairs(seen.workers) do
    local spans = report.spans
    if spans and (spans.exported or 0) > 0 and not (spans.error or spans.dropping) then
      findings:add("ok", "spans", ("worker %s exports spans to %s"):format(report.id, spans.collector))
    end
  end
  for _, hook in ipairs(seen.webhooks or {}) do
    if hook.workers > 0 then
      findings:add("ok", "webhooks", ("webhook %s has a worker that listens"):format(hook.name))
    end
  end
end

---@param worker moonpost.Worker
---@return table<string, true> returned The routes whose failures show that no queue takes them.
local function returned_routes(worker)
  local returned = {}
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
    examine_health(worker, findings)
    returned = returned_routes(worker)
  end
  examine_routes(worker, findings, returned)
  outside.examine(worker, findings)
  return table.move(findings, 1, #findings, 1, {})
end

return doctor
