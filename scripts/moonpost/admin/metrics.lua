-- Writes the metrics as Prometheus text: those of this process, and then those of the whole app.

local Tally = require "moonpost.worker.events.tally"
local health = require "moonpost.operations.health"
local text = require "moonpost.text"

local ESCAPES = { ["\\"] = "\\\\", ['"'] = '\\"', ["\n"] = "\\n" }
local NO_WORKFLOWS =
  { waiting = 0, woken = 0, awaited = {}, overdue = 0, overdue_timeout = 0, undone = 0, cancelled = 0 }

---Adds one sample, with labels as name, value, name, value... An unknown value adds none.
---@alias moonpost.AddSample fun(value: number|boolean|nil, ...: string)
---@alias moonpost.Family fun(name: string, kind: string, help: string): moonpost.AddSample, fun(suffix: string): moonpost.AddSample

local metrics = {}

---@param lines string[]
---@param app string
---@return moonpost.Family
local function families(lines, app)
  return function(name, kind, help)
    lines[#lines + 1] = ("# HELP moonpost_%s %s\n# TYPE moonpost_%s %s\n"):format(name, help, name, kind)
    local function series(suffix)
      return function(value, ...)
        local words, labels = { "app", app, ... }, {}
        for at = 1, #words, 2 do
          labels[#labels + 1] = ('%s="%s"'):format(words[at], (text.utf8(words[at + 1]):gsub('[\\"\n]', ESCAPES)))
        end
        value = value == true and 1 or value == false and 0 or value
        lines[#lines + 1] = value and ("moonpost_%s%s{%s} %s\n"):format(name, suffix, table.concat(labels, ","), value)
      end
    end
    return series "", series
  end
end

---@param family moonpost.Family
---@param worker moonpost.Worker
---@param lag number
local function process(family, worker, lag)
  local system = worker.host.system
  local add = family("worker_info", "gauge", "This worker's version and roles.")
  add(1, "version", system.version, "roles", table.concat(worker.roles, ","))
  family("ready", "gauge", "Whether /readyz says that this worker is ready.")((worker:ready()))
  family("generation", "gauge", "The generation of the app's code that new work runs on.")(worker.generation.number)
  family("release_info", "gauge", "The release that this worker runs.")(1, "release", worker.generation.release)
  family("loop_lag_seconds", "gauge", "The longest that the loop was late in the last 30 to 60 seconds.")(lag)
  family("resident_memory_bytes", "gauge", "This process's resident memory.")(system.usage().rss)
  add = family("connection_up", "gauge", "Whether a connection to a server is open.")
  for _, link in ipairs(worker:all_links()) do
    add(link.tried and (not link.trouble or link.trouble.blocked == true), "link", link.name)
  end
  local trouble = worker.publisher.link.trouble
  family("publisher_blocked", "gauge", "Whether a broker alarm blocks publishing.")(
    trouble ~= nil and trouble.blocked == true
  )
  add = family(
    "sends_total",
    "counter",
    "Sends that this worker accepted, and publishes that the broker confirmed or refused."
  )
  for _, outcome in ipairs(text.keys(worker.tally.sends)) do
    add(worker.tally.sends[outcome], "outcome", outcome)
  end
end

---@param family moonpost.Family
---@param reports table<string, moonpost.ConsumerReport>
---@param tallies table<string, moonpost.ConsumerTally>
local function handlers(family, reports, tallies)
  local names = text.keys(reports)
  local add = family("messages_total", "counter", "Deliveries that this worker settled, by outcome.")
  for _, name in ipairs(names) do
    local outcomes = tallies[name].outcomes
    for _, outcome in ipairs(text.keys(outcomes)) do
      add(outcomes[outcome], "consumer", name, "outcome", outcome)
    end
  end
  add = family("handlers_running", "gauge", "Handlers that run in this worker now.")
  for _, name in ipairs(names) do
    add(reports[name].running, "consumer", name)
  end
  local _, series = family("handler_duration_seconds", "histogram", "How long each attempt's handler ran.")
  for _, name in ipairs(names) do
    local tally, count = tallies[name], 0
    for index, runs in ipairs(tally.buckets) do
      count = count + runs
      series "_bucket"(count, "consumer", name, "le", tostring(Tally.BOUNDS[index] or "+Inf"))
    end
    series "_sum"(tally.seconds, "consumer", name)
    series "_count"(count, "consumer", name)
  end
end

---@param family moonpost.Family
---@param report moonpost.SpanReport
local function spans(family, report)
  local add = family("spans_total", "counter", "Spans that this worker has exported or dropped.")
  add(report.exported, "outcome", "exported")
  add(report.dropped, "outcome", "dropped")
  family("spans_queued", "gauge", "Spans that wait for the collector.")(report.queued)
end

---@param family moonpost.Family
---@param worker moonpost.Worker
local function webhooks(family, worker)
  local add =
    family("webhook_requests_total", "counter", "Requests to a webhook that this worker answered, by outcome.")
  for _, name in ipairs(text.keys(worker.app.webhooks)) do
    for _, outcome in ipairs(Tally.WEBHOOK_OUTCOMES) do
      add((worker.tally.webhooks[name] or {})[outcome] or 0, "webhook", name, "outcome", outcome)
    end
  end
end

---@param family moonpost.Family
---@param seen moonpost.Overview
local function app(family, seen)
  local outbox, failed = seen.outbox, seen.failed
  local add = family("queue_depth", "gauge", "Messages that wait in a consumer's queue, or for a retry.")
  for _, consumer in ipairs(seen.consumers) do
    add(consumer.ready, "consumer", consumer.name, "state", "ready")
    add(consumer.retrying, "consumer", consumer.name, "state", "retrying")
  end
  add = family("trouble", "gauge", "What one check of the app's health finds: 0 nothing, 1 note, 2 warning, 3 failure.")
  for _, check in ipairs(seen.health and health.CHECKS or {}) do
    add(health.rank(seen, check), "check", check)
  end
  if not (outbox and failed) then
    return
  end
  for _, field in ipairs { "attempts", "failures", "seconds" } do
    add = family("canary_" .. field, "gauge", ("The %s of each side of the canary that is under way."):format(field))
    for _, sides in ipairs(seen.canary and seen.canary.consumers or {}) do
      for _, side in ipairs { "old", "new" } do
        add(sides[side][field], "consumer", sides.name, "side", side, "release", seen.canary[side].release)
      end
    end
  end
  add = family("former_queue_depth", "gauge", "Messages in a queue that the app no longer has, or in its wait queues.")
  for _, former in ipairs(seen.former_queues) do
    add(former.messages, "queue", former.queue)
  end
  add = family("consumer_starved", "gauge", "Whether a worker gets nothing from a consumer's queue that is not empty.")
  for _, consumer in ipairs(seen.consumers) do
    add(consumer.starved == true, "consumer", consumer.name)
  end
  family("outbox_records", "gauge", "Accepted messages that the broker has not confirmed, less delayed sends.")(
    outbox.records
  )
  family("outbox_age_seconds", "gauge", "The age of the outbox record that is due first.")(outbox.age or 0)
  family("delayed_sends", "gauge", "Delayed sends that wait for their time.")(outbox.delayed)
  add = family("failures_unresolved", "gauge", "Failure records that have not turned to success.")
  add(failed.failed, "status", "failed")
  add(failed.replaying, "status", "replaying")
  family("failures_resent", "gauge", "Unresolved failure records whose id was sent again.")(failed.resent)
  add = family("retries_lost", "gauge", "Retries that never came back from the broker.")
  for _, consumer in ipairs(seen.consumers) do
    add(consumer.lost, "consumer", consumer.name)
  end
  add = family("deliveries_held", "gauge", "Deliveries that workers have in hand, running or not.")
  for _, consumer in ipairs(seen.consumers) do
    add(consumer.held, "consumer", consumer.name)
  end
  family("failed_queue_depth", "gauge", "Failures that no worker has stored yet.")(failed.queued)
  family("workers", "gauge", "Live workers of the app.")(seen.workers_known and #seen.workers or nil)
  add = family("consumer_workers", "gauge", "Live workers that run a consumer.")
  for _, consumer in ipairs(seen.consumers) do
    add(consumer.workers, "consumer", consumer.name)
  end
  add = family("consumer_waiting", "gauge", "Whether a consumer is held back, by reason.")
  for _, consumer in ipairs(seen.consumers) do
    for _, reason in ipairs { "breaker", "paused", "rate" } do
      add(consumer.waiting == reason, "consumer", consumer.name, "reason", reason)
    end
  end
end

---Keys are no labels, since there can be millions of them.
---@param family moonpost.Family
---@param seen moonpost.Overview
local function keys_and_timers(family, seen)
  for _, gauge in ipairs {
    { "parked", "parked_messages", "Messages in the lines of a consumer's keys, running or not." },
    { "longest_line", "longest_line", "Messages in the longest line of a consumer's keys." },
    { "held_keys", "held_keys", "Keys that wait for a message that has failed for good." },
    { "full", "consumer_full", "Whether a consumer has reached max_parked, and reads no more of its queue." },
    { "deferred", "deferred_messages", "Messages that have deferred, and are neither done nor failed." },
    { "deferred_age", "deferred_age_seconds", "How long ago the oldest of those first deferred." },
  } do
    local add = family(gauge[2], "gauge", gauge[3])
    for _, consumer in ipairs(seen.consumers) do
      add(consumer[gauge[1]] or 0, "consumer", consumer.name)
    end
  end
  local add = family("former_consumer_parked", "gauge", "Messages parked for a consumer that the app no longer has.")
  for _, owner in ipairs(seen.lines or {}) do
    add(owner.removed and owner.parked, "consumer", owner.consumer or "")
  end
  family("outbox_keyed", "gauge", "Those of the outbox's records that wait in a key's line.")(seen.outbox.keyed)
  add = family("timer_paused", "gauge", "Whether a timer is paused.")
  for _, timer in ipairs(seen.timers or {}) do
    add(timer.paused, "timer", timer.name)
  end
end

---@param family moonpost.Family
---@param seen moonpost.Overview
local function workflows(family, seen)
  -- A counter must be there with its 0, or its first increase is not seen.
  local by_name, statuses = {}, {}
  for _, consumer in ipairs(seen.consumers) do
    by_name[consumer.name] = setmetatable({ consumer = consumer.name }, { __index = NO_WORKFLOWS })
  end
  for _, own in ipairs(seen.workflows) do
    by_name[own.consumer] = own
  end
  for index, name in ipairs(text.keys(by_name)) do
    statuses[index] = by_name[name]
  end
  local add = family("waiting_messages", "gauge", "Messages that sleep, wait for an event or gather.")
  for _, own in ipairs(statuses) do
    add(own.waiting, "consumer", own.consumer)
  end
  add = family("waiting_for_event", "gauge", "Those that wait for an event, or for any of a list.")
  for _, own in ipairs(statuses) do
    for _, awaited in ipairs(own.awaited) do
      add(awaited.count, "consumer", own.consumer, "event", table.concat(awaited.events, ","))
    end
  end
  add = family("woken_messages", "gauge", "Messages that go on from a wait: due, running, or waiting for a retry.")
  for _, own in ipairs(statuses) do
    add(own.woken, "consumer", own.consumer)
  end
  add = family("wake_overdue_seconds", "gauge", "How late the first wake or timeout is that is due.")
  for _, own in ipairs(statuses) do
    add(math.max(own.overdue, own.overdue_timeout), "consumer", own.consumer)
  end
  add = family("workflows_ended_total", "counter", "Messages that have ended other than by success or failure.")
  for _, own in ipairs(statuses) do
    add(own.undone, "consumer", own.consumer, "outcome", "undone")
    add(own.cancelled, "consumer", own.consumer, "outcome", "cancelled")
  end
end

---@param worker moonpost.Worker
---@param seen moonpost.Overview
---@param lag number
---@return string
function metrics.render(worker, seen, lag)
  local lines = {}
  local family = families(lines, worker.app.name)
  process(family, worker, lag)
  if worker.parts.consumers then
    handlers(family, worker.parts.consumers:report(), worker.tally.consumers)
  end
  if worker.tracer then
    spans(family, assert(worker.spans:report()))
  end
  if worker.webhooks then
    webhooks(family, worker)
  end
  app(family, seen)
  if seen.lines then
    keys_and_timers(family, seen)
  end
  if seen.workflows then
    workflows(family, seen)
  end
  return table.concat(lines)
end

return metrics
