-- Checks that RabbitMQ is there, has no alarm or harmful policy, and has the app's topology. It creates nothing.

local Connection = require "moonpost.clients.amqp.connection"
local Management = require "moonpost.operations.doctor.management"
local Topology = require "moonpost.worker.topology"
local alarm = require "moonpost.operations.alarm"
local endpoints = require "moonpost.clients.endpoints"
local policies = require "moonpost.operations.doctor.policies"
local queues = require "moonpost.message.queues"
local text = require "moonpost.text"

local PROBE_SECONDS, NOT_FOUND = 3, 404

local broker = {}

---@param worker moonpost.Worker
---@param connection moonpost.AmqpConnection
---@param findings moonpost.Findings
local function probe(worker, connection, findings)
  if not alarm.probe(worker, connection, PROBE_SECONDS) or connection.blocked then
    local message = ("RabbitMQ at %s has an alarm and blocks publishers: %s"):format(
      connection.label,
      connection.blocked or "it is silent"
    )
    findings:add("fail", "alarm", message, "free memory or disk on the broker; sends wait in the outbox meanwhile")
  else
    findings:add("ok", "alarm", "RabbitMQ has no alarm")
  end
end

---Declaring what exists changes nothing, and is the one way to have its arguments compared.
---@param worker moonpost.Worker
---@param findings moonpost.Findings
local function compare(worker, findings)
  local before, count = #findings, 0
  for _, declaration in ipairs(Topology.plan(worker.app, true)) do
    local fields, title = declaration.fields, declaration.title
    if declaration.method ~= "queue.bind" then
      local look = { queue = fields.queue, exchange = fields.exchange, passive = true }
      local channel <close>, err = worker.amqp:channel(0)
      if channel then
        err = select(2, channel:call(declaration.method, look))
      end
      if not (err and err.reply_code == NOT_FOUND) then
        count, err = count + 1, err or select(2, worker.topology:apply { declaration })
        if err then
          findings:add("fail", "topology", err.message, "make app.lua and the broker agree; nothing is deleted for you")
        end
      elseif fields.passive then
        findings:add(
          "fail",
          "topology",
          title .. " does not exist",
          "have its owner create it, or drop `declare = false`"
        )
      elseif not (fields.arguments or {})["x-dead-letter-strategy"] then -- A wait queue is made when it is needed.
        findings:add("warn", "topology", title .. " does not exist yet", "run `moonpost declare`, or start a worker")
      end
    end
  end
  for _, name in ipairs(text.keys(worker.topology.untyped)) do
    local message = "queue %s was declared without a type, and so has the vhost's default type and delivery limit"
    findings:add(
      "warn",
      "topology",
      message:format(name),
      "give its consumer another `queue`, or delete it when it is empty"
    )
  end
  local stream = worker.topology:refuse_streams(worker.app)
  if stream then
    findings:add("fail", "topology", stream.message, "give the consumer another `queue`")
  end
  if #findings == before then
    findings:add("ok", "topology", ("%d exchanges and queues exist with the right arguments"):format(count))
  end
end

---@param app moonpost.AppSpec
---@param findings moonpost.Findings
local function advise_on_old_cluster(app, findings)
  for _, declaration in ipairs(Topology.plan(app, true)) do
    local target = declaration.item and declaration.item.target
    if target and target ~= queues.name(app.name, "checks") then
      local message = "in a cluster of RabbitMQ 3.10, retries can stall in their wait queue after a node is lost"
      return findings:add("warn", "retries", message, 'set `retry_in = "ledger"` in app.lua, or move to RabbitMQ 4')
    end
  end
end

---@param worker moonpost.Worker
---@param findings moonpost.Findings
function broker.examine(worker, findings)
  local nodes, reached = endpoints.amqp(worker:setting "AMQP_URL"), nil
  for _, endpoint in ipairs(nodes) do
    local connection, err = Connection.open(worker.loop, endpoint, "moonpost doctor")
    if connection then
      reached = connection
      findings:add("ok", "connection", ("RabbitMQ at %s takes our login"):format(connection.label))
      findings:version("RabbitMQ", connection.server.version, 3, 10)
      probe(worker, connection, findings)
      connection:close()
    elseif err then
      local advice = err.code == "refused" and "correct MOONPOST_AMQP_URL, or give that user access to the vhost"
        or "start RabbitMQ, or correct MOONPOST_AMQP_URL"
      findings:add("fail", "connection", err.message, advice)
    end
  end
  if reached then
    compare(worker, findings)
    local url, scope = worker:setting "MANAGEMENT_URL", { worker = worker, generation = worker.generation }
    local management = url and Management.new(scope, url, nodes[1]) or nil
    policies.examine(management, worker.app, reached:major_version(), findings)
    if tostring(reached.server.version):find "^3%.10%." and (management and management:nodes() or #nodes) > 1 then
      advise_on_old_cluster(worker.app, findings)
    end
  end
end

return broker
