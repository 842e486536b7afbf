-- `moonpost status`.

local alarm = require "moonpost.operations.alarm"
local canary = require "moonpost.cli.canary"
local common = require "moonpost.cli.common"
local keys = require "moonpost.cli.keys"
local leftovers = require "moonpost.worker.topology.leftovers"
local output = require "moonpost.cli.output"
local overview = require "moonpost.operations.status"
local task = require "moonpost.async.task"
local text = require "moonpost.text"
local timers = require "moonpost.cli.timers"

local REDIS_SECONDS, REFRESH_SECONDS = 2, 2
local WAITING = { paused = "paused", breaker = "waiting: its breaker is open", rate = "waiting: rate limit" }

local status = {}

---@param parser any
function status.define(parser)
  common.define(parser)
  parser:flag("--watch", "Keep refreshing. With --json, each refresh is one line.")
end

---@param seen moonpost.Overview
local function show_summary(seen)
  local rows = { { "App", seen.app } }
  rows[2] = { "RabbitMQ", seen.servers.rabbitmq.error or seen.servers.rabbitmq.refusal or "up" }
  rows[3] = { "Redis", seen.servers.redis.error or seen.servers.redis.refusal or "up" }
  local outbox, failed = seen.outbox, seen.failed
  if outbox and failed then
    local age = outbox.age and outbox.records > 0 and (" (for %s)"):format(output.span(outbox.age)) or ""
    age = age .. ((outbox.keyed or 0) > 0 and (", %d of them with a key"):format(outbox.keyed) or "")
    rows[4] = {
      "Outbox",
      ("%d waiting%s, %d delayed; %d accepted in all"):format(outbox.records, age, outbox.delayed, seen.sent),
    }
    local queued = (failed.queued or 0) > 0 and ("; %d more in the failed queue"):format(failed.queued) or ""
    queued = queued .. (failed.resent > 0 and ("; %d sent again since failing"):format(failed.resent) or "")
    rows[5] = {
      "Failures",
      ("%d failed, %d replaying, %d recovered%s"):format(failed.failed, failed.replaying, failed.success, queued),
    }
  end
  rows[#rows + 1] = { "Health", seen.health.headline }
  for _, trouble in ipairs(seen.health.troubles) do
    rows[#rows + 1] = trouble.level ~= "note" and trouble.check ~= "connection" and { "", trouble.message } or nil
  end
  output.table(rows)
end

---@param seen moonpost.Overview
local function show_workflows(seen)
  local rows = { { "WORKFLOWS OF", "UNDONE", "CANCELLED", "WAITING" } }
  for index, own in ipairs(seen.workflows or {}) do
    local parts, rest = {}, own.waiting
    for place, awaited in ipairs(own.awaited) do
      parts[place], rest =
        ("%d for %s"):format(awaited.count, table.concat(awaited.events, " or ")), rest - awaited.count
    end
    parts[#parts + 1] = rest > 0 and rest .. " asleep or gathering" or not parts[1] and "0" or nil
    rows[index + 1] = { own.consumer, own.undone, own.cancelled, table.concat(parts, ", ") }
  end
  if rows[2] then
    io.stdout:write "\n"
    output.table(rows)
  end
end

---@param seen moonpost.Overview
---@param now number
local function show(seen, now)
  show_summary(seen)
  local function absent(consumer)
    return seen.servers.rabbitmq.up and not consumer.doubtful and "-" or "?" -- The first: its queue does not exist.
  end
  local rows =
    { { "CONSUMER", "READY", "RUNNING", "RETRYING", "DONE", "DUPLICATES", "FAILED", "WORKERS", "HELD", "STATE" } }
  for _, c in ipairs(seen.consumers) do
    local state = WAITING[c.waiting]
      or (c.full and "waiting: it has reached max_parked")
      or (c.unread and "waiting to be the only reader of its queue")
      or (c.starved and "gets nothing, although its queue is not empty")
      or (not seen.outbox and "unknown" or c.workers == 0 and "no worker runs it")
      or ((seen.servers.redis.refusal or not seen.servers.rabbitmq.up) and "waiting for a server" or "working")
    for _, word in ipairs { "parked", "deferred", "waiting", "woken" } do
      local count = word == "deferred" and c.deferred or c.places[word]
      state = (count or 0) > 0 and ("%s; %d %s"):format(state, count, word) or state
    end
    rows[#rows + 1] = {
      c.name,
      c.ready or absent(c),
      c.running or "?",
      c.retrying or (seen.outbox and absent(c) or "?"),
      c.done or "?",
      c.duplicate or "?",
      c.failed or "?",
      c.workers or "?",
      c.places.held or "?",
      state .. ((c.lost or 0) > 0 and ("; %d never came back from a retry"):format(c.lost) or ""),
    }
  end
  io.stdout:write "\n"
  output.table(rows[2] and rows or { { "The app has no consumers." } })
  rows = { { "WEBHOOK", "ACCEPTED", "REJECTED", "ERRORS", "TOO LARGE", "UNAVAILABLE", "WORKERS" } }
  for index, hook in ipairs(seen.webhooks or {}) do
    rows[index + 1] =
      { hook.name, hook.accepted, hook.rejected, hook.error, hook.too_large, hook.unavailable, hook.workers }
  end
  if rows[2] then
    io.stdout:write "\n"
    output.table(rows)
  end
  keys.show(seen, true)
  show_workflows(seen)
  if seen.timers and seen.timers[1] then
    io.stdout:write "\n"
    timers.show(seen.timers)
  end
  rows = { { "SPANS OF", "COLLECTOR", "EXPORTED", "QUEUED", "DROPPED" } }
  for _, report in ipairs(seen.workers) do
    local spans = report.spans or {}
    rows[#rows + 1] = spans.collector and { report.id, spans.collector, spans.exported, spans.queued, spans.dropped }
  end
  if rows[2] then
    io.stdout:write "\n"
    output.table(rows)
  end
  rows = { { "OLD QUEUE", "MESSAGES", "STATE" } }
  for index, former in ipairs(seen.former_queues) do
    rows[index + 1] = { former.queue, former.messages, leftovers.state(former) }
  end
  if rows[2] then
    io.stdout:write "\n"
    output.table(rows)
  end
  if seen.canary then
    io.stdout:write "\n"
    canary.show(seen.canary)
  end
  rows = { { "WORKER", "GENERATION", "UP", "ROLES", "RELEASE", "STATE" } }
  for _, report in ipairs(seen.workers) do
    local trouble = report.links.consume.error or report.links.publish.error or report.refusal
    for _, name in ipairs(text.keys(report.links)) do
      trouble = trouble or report.links[name].error
    end
    trouble = trouble or (report.reload_error and "its last reload failed")
    local roles = table.concat(report.roles, ",")
    rows[#rows + 1] = {
      report.id,
      report.generation,
      output.span(now - report.started_at),
      roles,
      report.release or "?",
      trouble or "working",
    }
  end
  if seen.workers_known then
    io.stdout:write "\n"
    output.table(rows[2] and rows or { { "No worker is running." } })
  end
end

---@param loop moonpost.Loop
---@param args table
---@return integer status 1 if a server is away.
function status.run(loop, args)
  local worker <close> = common.open_to_operate(loop, args)
  while true do
    local seen = overview.read(worker, REDIS_SECONDS)
    if seen.servers.rabbitmq.up and not seen.servers.rabbitmq.refusal and alarm.look(worker) then
      seen = overview.read(worker, REDIS_SECONDS)
    end
    if args.json then
      output.json(seen)
    else
      io.stdout:write(args.watch and (loop.host.system.isatty(1) and "\27[H\27[2J" or "\n") or "")
      show(seen, loop.host.time())
    end
    if not (args.watch and output.flush()) then
      return seen.servers.rabbitmq.up and seen.servers.redis.up and 0 or 1
    end
    task.sleep(REFRESH_SECONDS)
  end
end

return status
