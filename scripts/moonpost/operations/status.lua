-- How an app is doing, across all its workers, as its servers tell it.

local Pool = require "moonpost.async.pool"
local Tally = require "moonpost.worker.events.tally"
local errors = require "moonpost.errors"
local health = require "moonpost.operations.health"
local json = require("moonpost.native").json
local keys = require "moonpost.operations.keys"
local leftovers = require "moonpost.worker.topology.leftovers"
local places = require "moonpost.operations.places"
local queues = require "moonpost.message.queues"
local text = require "moonpost.text"
local timers = require "moonpost.operations.timers"
local verdict = require "moonpost.operations.verdict"
local workflows = require "moonpost.operations.workflows"

---@class moonpost.ConsumerStatus
---@field name string
---@field queue string
---@field places? moonpost.Places
---@field ready? integer Messages in its queue. Absent if the queue does not exist, or RabbitMQ is away.
---@field doubtful? boolean `ready` is absent because the queue's leader may not have answered.
---@field parked? integer Messages in its keys' lines, running or not. Absent while Redis is away, as are the next six.
---@field held_keys? integer Keys that a failure holds.
---@field longest_line? integer
---@field full? boolean It has reached `max_parked`.
---@field unread? boolean It is ordered, and none of its workers has become its queue's reader.
---@field deferred? integer Messages that have deferred, and are neither done nor failed.
---@field deferred_age? number Seconds since the oldest of them first did.
---@field starved? boolean A worker gets nothing from its queue, although that is not empty.
---@field retrying? integer Messages in its wait queues, and retries and deferrals that wait in the outbox.
---@field workers? integer Absent while the workers are unknown, as are the next two.
---@field running? integer
---@field held? integer Deliveries that workers have in hand, running or not.
---@field lost? integer Retries that never came back. Absent while Redis is away, as is all that follows.
---@field waiting? "paused"|"breaker"|"rate"
---@field done? integer Since the app began, as are the four that follow.
---@field duplicate? integer
---@field retried? integer
---@field failed? integer
---@field resent? integer Deliveries of an id that had failed for good.

---The counts are those of the live workers, each since it started.
---@class moonpost.WebhookStatus
---@field name string
---@field route string
---@field workers integer Those that listen for it.
---@field [moonpost.WebhookOutcome] integer

---@class moonpost.Overview
---@field app string
---@field servers table<"rabbitmq"|"redis", { up: boolean, error: string?, refusal: string?, time: number? }>
---@field places? moonpost.Places Of all consumers.
---@field health? moonpost.Health
---@field sent? integer Absent while Redis is away, as are `outbox` and `failed`.
---@field outbox? { records: integer, delayed: integer, keyed: integer?, age: number?, overdue: number? }
---@field failed? { failed: integer, replaying: integer, success: integer, resent: integer, queued: integer? }
---@field consumers moonpost.ConsumerStatus[]
---@field webhooks? moonpost.WebhookStatus[]
---@field lines? moonpost.OwnerLines[]
---@field deferred? moonpost.Deferred[] Each consumer's oldest.
---@field workflows? moonpost.WorkflowStatus[]
---@field timers? moonpost.TimerStatus[]
---@field former_queues? moonpost.FormerQueue[]
---@field canary? moonpost.CanarySummary While one is under way.
---@field workers moonpost.WorkerReport[]
---@field workers_known boolean False while they cannot report: Redis is away, or refuses writes for more than memory.

-- Each count of a queue takes a channel.
local COUNTS_AT_ONCE = 8

local overview = {}

---@param worker moonpost.Worker
---@param status moonpost.Overview
---@param queue string
---@param consumed? boolean A worker says that it consumes the queue.
---@return integer? messages
---@return boolean? doubtful
local function depth(worker, status, queue, consumed)
  if not status.servers.rabbitmq.up then
    return nil
  end
  local found, err = worker.topology:depth(queue, consumed)
  if err and not err.reply_code then
    status.servers.rabbitmq = { up = false, error = text.utf8(err.message) }
  end
  return found and not found.doubtful and found.messages or nil, found and found.doubtful
end

---@param worker moonpost.Worker
---@param status moonpost.Overview
---@param spec moonpost.ConsumerSpec
---@param totals table
---@return moonpost.ConsumerStatus
local function consumer_status(worker, status, spec, totals)
  local entry, consumed = { name = spec.name, queue = spec.queue, workers = 0, running = 0 }, false
  for _, report in ipairs(status.workers) do
    local own = report.consumers[spec.name]
    consumed = consumed or (own ~= nil and not (own.waiting or own.full or own.standing_by) and report.links.consume.up)
    for _, queue in ipairs(report.starved or {}) do
      entry.starved = entry.starved or queue == spec.queue or nil
    end
  end
  entry.ready, entry.doubtful = depth(worker, status, spec.queue, consumed)
  if not status.servers.redis.up then
    return { name = entry.name, queue = entry.queue, ready = entry.ready, doubtful = entry.doubtful }
  end
  local seen = {}
  for _, seconds in ipairs(entry.ready and spec.retry or {}) do
    local waiting = seconds > 0 and not seen[seconds] and depth(worker, status, queues.wait(spec.queue, seconds))
    entry.retrying, seen[seconds] = (entry.retrying or 0) + (waiting or 0), true
  end
  entry.retrying = entry.ready and status.servers.rabbitmq.up and (entry.retrying or 0) + (totals.parked or 0) or nil
  entry.held, entry.lost = 0, totals.missing or 0
  for _, outcome in ipairs { "done", "duplicate", "retried", "failed", "resent" } do
    entry[outcome] = totals[outcome] or 0
  end
  for _, report in ipairs(status.workers) do
    local own = report.consumers[spec.name]
    if own then
      entry.workers, entry.running = entry.workers + 1, entry.running + own.running
      entry.held = entry.held + (own.held or own.running)
      entry.waiting = entry.waiting or (own.waiting ~= "paused" and own.waiting or nil)
    end
  end
  if not status.workers_known then
    entry.workers, entry.running, entry.held = nil, nil, nil
  end
  return entry
end

---@param app moonpost.AppSpec
---@param reports moonpost.WorkerReport[]
---@return moonpost.WebhookStatus[]
local function webhooks(app, reports)
  local entries = json.array {}
  for index, name in ipairs(text.keys(app.webhooks)) do
    local entry = { name = name, route = app.webhooks[name].route, workers = 0 }
    for _, outcome in ipairs(Tally.WEBHOOK_OUTCOMES) do
      entry[outcome] = 0
    end
    for _, report in ipairs(reports) do
      local own = report.webhooks and report.webhooks[name]
      entry.workers = entry.workers + (own and 1 or 0)
      for outcome, count in pairs(own or {}) do
        entry[outcome] = (entry[outcome] or 0) + count
      end
    end
    entries[index] = entry
  end
  return entries
end

---Never raises for a server that is away; it says so, and leaves out what that server knows.
---@param worker moonpost.Worker
---@param seconds number How long to wait for Redis.
---@param broker_error? string Why RabbitMQ is not to be asked.
---@return moonpost.Overview
function overview.read(worker, seconds, broker_error)
  local app, control, deadline = worker.app, worker.control, worker.loop.now() + seconds
  local servers = { rabbitmq = { up = not broker_error, error = broker_error }, redis = { up = true } }
  ---@type moonpost.Overview
  local status =
    { app = app.name, servers = servers, consumers = json.array {}, workers = json.array {}, workers_known = false }
  local totals, paused, of_keys = {}, {}, {}
  local ok, err = pcall(function()
    local counts, reports, pauses = Pool.all(worker.loop, function()
      return control:counts(deadline)
    end, function()
      return control:workers(deadline)
    end, function()
      return control:paused(deadline)
    end)
    status.workers_known = not counts.refusal or text.starts(counts.refusal, "OOM")
    status.workers = status.workers_known and reports or status.workers
    paused, totals, status.sent = pauses, counts.consumers, counts.sent
    local age = counts.outbox_since and math.max(0, worker.host.time() - counts.outbox_since)
    status.outbox = { records = counts.outbox, delayed = counts.delayed, age = age }
    status.outbox.overdue = counts.outbox_due and counts.outbox_due < counts.now and counts.now - counts.outbox_due
      or nil
    servers.redis.refusal, servers.redis.time = counts.refusal and text.utf8(counts.refusal), counts.now
    status.failed =
      { failed = counts.failed, replaying = counts.replaying, success = counts.success, resent = counts.resent }
    of_keys, status.timers = keys.add_to(worker, status, totals, deadline), timers.list(worker, deadline)
    status.workflows = workflows.read(worker, totals, deadline)
  end)
  if not ok then
    servers.redis = { up = false, error = errors.is(err) and text.utf8(tostring(err)) or error(err, 0) }
    status.workers_known = false
  end
  local pool = Pool.new(worker.loop, COUNTS_AT_ONCE)
  pool:add(function()
    local queued = depth(worker, status, queues.name(app.name, "failed"))
    if status.failed then
      status.failed.queued = queued
    end
  end)
  for index, name in ipairs(text.keys(app.consumers)) do
    pool:add(function()
      local entry = consumer_status(worker, status, app.consumers[name], totals[name] or {})
      for field, value in pairs(of_keys[name] or {}) do
        entry[field] = value
      end
      entry.waiting, status.consumers[index] = paused[name] and "paused" or entry.waiting, entry
      entry.places = places.of(entry, status, app.consumers[name].keyed)
    end)
  end
  pool:finish()
  status.places = places.total(status.consumers)
  local trouble = worker.publishing.link.trouble
  servers.rabbitmq.refusal = servers.rabbitmq.up and trouble and trouble.blocked and text.utf8(trouble.message) or nil
  status.webhooks = status.workers_known and webhooks(app, status.workers) or nil
  local items = servers.rabbitmq.up and status.workers_known and worker.inventory:read(worker.loop.now() + seconds)
  status.former_queues = json.array(leftovers.former_queues(worker.topology, items or {}, status.workers))
  for _, report in ipairs(status.workers) do
    -- A worker of 0.1 tells only of the reloads that were asked for through Redis.
    report.reload_error = report.reload_error or (not report.declares and report.reload and report.reload.error) or nil
  end
  status.canary = verdict.summary(status.workers)
  status.health = health.judge(status, app)
  return status
end

return overview
