-- Judges an app's health from its overview. The dashboard's headline, `status`, `doctor` and the alerts all show this
-- one judgement, so they cannot disagree.

local json = require("moonpost.native").json
local keys = require "moonpost.operations.keys"
local leftovers = require "moonpost.worker.topology.leftovers"
local text = require "moonpost.text"
local workflows = require "moonpost.operations.workflows"

local STALE_OUTBOX_SECONDS, OVERDUE_SECONDS = 60, 10

---@class moonpost.Trouble
---@field level "note"|"warn"|"fail"
---@field check string One of `health.CHECKS`.
---@field title string Short enough for a headline.
---@field message string
---@field advice string

---@class moonpost.Health
---@field level "ok"|"note"|"warn"|"fail" That of the worst trouble.
---@field headline string
---@field troubles moonpost.Trouble[] The worst first.

---@alias moonpost.AddTrouble fun(level: string, check: string, title: string, message: string, advice: string)

local health = {}

local RANKS = { ok = 0, note = 1, warn = 2, fail = 3 }
local SERVERS = { ledger = "Redis", consume = "RabbitMQ", publish = "RabbitMQ" }

-- Among troubles of one level a cause comes before its effects, and so makes the headline.
health.CHECKS = {
  "connection",
  "writes",
  "alarm",
  "links",
  "roles",
  "queues",
  "breaker",
  "keys",
  "workflows",
  "webhooks",
  "outbox",
  "lost",
  "reload",
  "releases",
  "canary",
  "spans",
  "paused",
  "failures",
}

---@param add moonpost.AddTrouble
---@param message string
local function alarm(add, message)
  local advice = "free memory or disk on the broker; sends wait in the outbox"
  add("fail", "alarm", "RabbitMQ blocks publishing", message, advice)
end

---@param add moonpost.AddTrouble
---@param seen moonpost.Overview
local function servers(add, seen)
  local redis, rabbitmq = seen.servers.redis, seen.servers.rabbitmq
  if not redis.up then
    add("fail", "connection", "Redis is away", redis.error or "", "messages wait in their queues until it is back")
  elseif redis.refusal then
    local full = text.starts(redis.refusal, "OOM")
    local advice = full and "raise `maxmemory`, or discard old failures" or "mend what Redis names"
    local message = "Redis refuses writes, so nothing is sent or handled: " .. redis.refusal
    add("fail", "writes", full and "Redis is full" or "Redis refuses writes", message, advice)
  end
  if not rabbitmq.up then
    add("fail", "connection", "RabbitMQ is away", rabbitmq.error or "", "sends wait in the outbox until it is back")
  elseif rabbitmq.refusal then
    alarm(add, rabbitmq.refusal)
  end
end

---@param add moonpost.AddTrouble
---@param id string A worker's.
---@param report moonpost.SpanReport
local function spans(add, id, report)
  for _, warning in ipairs(report.warnings or {}) do
    local message = ("worker %s: %s"):format(id, warning)
    add("warn", "spans", "An OTEL_ variable is ignored", message, "mend it, and restart the worker")
  end
  if report.error then
    local advice = "check the collector, and that the endpoint is its port for OTLP over HTTP; no message is held up"
    add("warn", "spans", "Spans do not reach the collector", ("worker %s: %s"):format(id, report.error), advice)
  elseif report.dropping then
    local message = ("worker %s has dropped %d spans"):format(id, report.dropped)
    add("warn", "spans", "Spans are dropped", message, "see its log; sample fewer traces, or speed up the collector")
  end
end

---@param add moonpost.AddTrouble
---@param seen moonpost.Overview
---@param report moonpost.WorkerReport
local function worker(add, seen, report)
  for _, name in ipairs(text.keys(report.links)) do
    local link, server = report.links[name], seen.servers[(SERVERS[name] or ""):lower()]
    local explained = server and (not server.up or (name == "ledger" and server.refusal))
    if link.blocked then
      alarm(add, link.error or "")
    elseif not (link.up or explained) then
      local title = "A worker cannot use " .. (SERVERS[name] or name)
      add("warn", "links", title, ("worker %s: %s"):format(report.id, link.error), "read that worker's log")
    end
  end
  if report.refusal then
    local message = ("worker %s: %s"):format(report.id, report.refusal)
    add("warn", "queues", "RabbitMQ refuses the app's queues", message, "make app.lua and the broker agree")
  end
  for _, queue in ipairs(report.starved or {}) do
    local message = ("worker %s gets nothing from queue %s, although it is not empty"):format(report.id, queue)
    local advice = "it keeps subscribing again; look at that queue in the broker's log"
    add("fail", "queues", "A worker gets nothing from " .. queue, message, advice)
  end
  if report.reload_error then
    local message = ("worker %s kept its old code: %s"):format(report.id, report.reload_error)
    add("warn", "reload", "The last reload failed", message, "mend the app, and reload again")
  end
end

---@param add moonpost.AddTrouble
---@param seen moonpost.Overview
---@param app moonpost.AppSpec
---@return table<string, true> running The roles that have a worker.
local function roles(add, seen, app)
  local running = {}
  for _, report in ipairs(seen.workers) do
    for _, role in ipairs(report.roles) do
      running[role] = true
    end
  end
  for _, need in ipairs {
    { "consumer", next(app.consumers) or next(app.timers), "no handler or timer runs" },
    { "scanner", true, "retries of sends, delayed sends and what a dead producer left stay in the outbox" },
    { "failed", true, "failures stay in the failed queue, where `moonpost failed` does not see them" },
    { "checker", app.checked, "checks are not looked at, so lost messages are not resent" },
    { "producer", app.checked, "resend commands are not carried out" },
  } do
    local role = need[1]
    if need[2] and not running[role] then
      local title = seen.workers[1] and ("No worker runs the %s role"):format(role) or "No worker is running"
      local advice = ("start `moonpost run`, or add %s to a worker's --roles"):format(role)
      add("warn", "roles", title, ("no worker runs the %s role, so %s"):format(role, need[3]), advice)
    end
  end
  return running
end

---@param add moonpost.AddTrouble
---@param consumer moonpost.ConsumerStatus
---@param has_role boolean? Some worker runs the consumer role.
local function consumer_troubles(add, consumer, has_role)
  local name = consumer.name
  if has_role and consumer.workers == 0 then
    local message = ("no worker runs consumer %s, so its messages wait"):format(name)
    add("warn", "roles", "No worker runs " .. name, message, "reload the workers, so that they have it")
  end
  if consumer.waiting == "breaker" then
    local message = ("consumer %s waits, since its attempts kept failing"):format(name)
    add("warn", "breaker", ("The breaker of %s is open"):format(name), message, "mend what its handler calls")
  elseif consumer.waiting == "paused" then
    local message = ("consumer %s is paused"):format(name)
    add("note", "paused", name .. " is paused", message, ("run `moonpost resume %s`"):format(name))
  end
  if consumer.lost > 0 then
    local message = ("%d retries of consumer %s never came back from the broker"):format(consumer.lost, name)
    local advice = "send the ids in the log again, and find what purged or dropped them"
    add("warn", "lost", ("Retries of %s never came back"):format(name), message, advice)
  end
end

---@param add moonpost.AddTrouble
---@param hook moonpost.WebhookStatus
local function webhook(add, hook)
  local name, unverified = hook.name, hook.rejected + hook.error
  if hook.workers == 0 then
    local message = ("webhook %s has no worker that listens"):format(name)
    local advice = "start a worker with MOONPOST_WEBHOOKS=host:port"
    add("warn", "webhooks", "No worker listens for " .. name, message, advice)
  elseif hook.accepted == 0 and unverified > 0 then
    local message = ("webhook %s has verified none of %d requests"):format(name, unverified)
    local advice = "check its secret, and look for errors of `verify` in the log"
    add("warn", "webhooks", ("Webhook %s verifies nothing"):format(name), message, advice)
  end
end

---@param add moonpost.AddTrouble
---@param former moonpost.FormerQueue
local function former_queue(add, former)
  local message = "the app no longer has queue %s, which holds %d messages: %s"
  local advice = former.foreign and "have its owner consume it, or delete it"
    or former.moved_to and "delete it and its wait queues once they are empty and the longest `retry` has passed"
    or "put back what read it; or, if its messages are not wanted, delete it and its wait queues"
  local level = former.moved_to and former.messages == 0 and "note" or "warn"
  message = message:format(former.queue, former.messages, leftovers.state(former))
  add(level, "queues", ("The old queue %s is left over"):format(former.queue), message, advice)
end

---@param add moonpost.AddTrouble
---@param seen moonpost.Overview
local function stores(add, seen)
  local outbox, failed = assert(seen.outbox), assert(seen.failed)
  local advice = "check that RabbitMQ takes publishes and that a scanner runs"
  if outbox.records > 0 and (outbox.age or 0) > STALE_OUTBOX_SECONDS then
    local message = ("%d messages wait in the outbox, one of them for over a minute"):format(outbox.records)
    add("warn", "outbox", "The outbox is not draining", message, advice)
  elseif (outbox.overdue or 0) > OVERDUE_SECONDS then
    add("warn", "outbox", "A send is overdue", "a message in the outbox is past its time, and nothing takes it", advice)
  end
  if failed.resent > 0 then
    local message = ("%d failed ids were sent again, and do not run until they are replayed"):format(failed.resent)
    local replay = "run `moonpost failed replay ID`, which uses a new body if one came"
    add("warn", "failures", "Failed ids were sent again", message, replay)
  end
  if failed.failed > 0 then
    local title = ("Working, with %d failure%s to look at"):format(failed.failed, failed.failed == 1 and "" or "s")
    local message = ("%d messages are in the failed store"):format(failed.failed)
    add("note", "failures", title, message, "see `moonpost failed list`")
  end
end

---During a canary the files differ, and a worker that starts has the new release; neither is a trouble yet.
---@param add moonpost.AddTrouble
---@param seen moonpost.Overview
local function releases(add, seen)
  local canary, counts, words, trying = seen.canary, {}, {}, false
  if canary then
    local message = "release %s runs %g%% of the attempts beside release %s"
    message = message:format(canary.new.release, 100 * canary.share, canary.old.release)
    add("note", "canary", "A canary is under way", message, "wait for its verdict, or run `moonpost rollback`")
  end
  for _, report in ipairs(seen.workers) do
    trying = trying or report.canary ~= nil
  end
  for _, report in ipairs(not trying and seen.workers or {}) do
    if report.release then
      counts[report.release] = (counts[report.release] or 0) + 1
    end
    if report.changed_file and not report.reload_error then
      local message = "worker %s runs release %s, but its %s has changed, so a restart would run other code"
      message = message:format(report.id, report.release, report.changed_file)
      add("warn", "releases", "The code differs from its files", message, "reload, or put the old files back")
    end
  end
  for index, release in ipairs(text.keys(counts)) do
    words[index] = ("%s on %d"):format(release, counts[release])
  end
  if words[2] then
    local message = "the workers run different releases: " .. table.concat(words, ", ")
    add("warn", "releases", "Releases are mixed", message, "give every worker the same files, and reload")
  end
end

---While the workers cannot report it judges only the servers, since too much else is unknown.
---@param seen moonpost.Overview
---@param app moonpost.AppSpec
---@return moonpost.Health
function health.judge(seen, app)
  local found, troubles = {}, json.array {}
  local function add(level, check, title, message, advice)
    local key = level .. check
    found[key] = found[key] or {}
    found[key][title .. message] = { level = level, check = check, title = title, message = message, advice = advice }
  end
  servers(add, seen)
  if seen.workers_known then
    local running = roles(add, seen, app)
    for _, report in ipairs(seen.workers) do
      worker(add, seen, report)
      spans(add, report.id, report.spans or {})
    end
    for _, consumer in ipairs(seen.consumers) do
      consumer_troubles(add, consumer, running.consumer)
    end
    for _, former in ipairs(seen.former_queues or {}) do
      former_queue(add, former)
    end
    for _, hook in ipairs(seen.webhooks or {}) do
      webhook(add, hook)
    end
    keys.troubles(add, seen)
    workflows.troubles(add, seen)
    releases(add, seen)
    stores(add, seen)
  end
  for _, level in ipairs { "fail", "warn", "note" } do
    for _, check in ipairs(health.CHECKS) do
      local alike = found[level .. check] or {}
      for _, key in ipairs(text.keys(alike)) do
        troubles[#troubles + 1] = alike[key]
      end
    end
  end
  local worst = troubles[1] or { level = "ok", title = "Everything is working" }
  return { level = worst.level, headline = worst.title, troubles = troubles }
end

---@param seen moonpost.Overview
---@param check string
---@return integer? rank From 0 for no trouble to 3 for a failure. Absent if it cannot be known.
function health.rank(seen, check)
  for _, trouble in ipairs(seen.health.troubles) do
    if trouble.check == check then
      return RANKS[trouble.level]
    end
  end
  return seen.workers_known and RANKS.ok or nil
end

return health
