-- `moonpost trace`.

local common = require "moonpost.cli.common"
local journal = require "moonpost.cli.journal"
local json = require("moonpost.native").json
local output = require "moonpost.cli.output"
local text = require "moonpost.text"
local trace = require "moonpost.operations.trace"

local STATUS = {
  done = "done",
  running = "running now",
  retrying = "waiting for a retry",
  deferred = "deferred, and due",
  parked = "parked in its key's line",
  waiting = "waiting for a worker",
  lost = "lost: its retry never came back from the broker",
  failed = "failed",
  replaying = "replayed, and waiting for a worker",
}

local command = {}

---@param parser any
function command.define(parser)
  common.define(parser)
  parser:argument("id", "The message's id."):argname "ID"
  parser
    :option(
      "--routing-key",
      "For another sender's message, if app.lua has only a pattern for its key; or a CloudEvent's source."
    )
    :argname "KEY"
end

---@param seen moonpost.Trace
---@param add fun(subject: string, format: string, ...: any)
local function describe_consumers(seen, add)
  for _, entry in ipairs(seen.consumers) do
    local key = entry.routing_key and (" (%s)"):format(entry.routing_key) or ""
    add(
      entry.consumer,
      "%s%s%s",
      entry.wait and "waiting at " .. text.quote(entry.wait.name) or STATUS[entry.status],
      entry.retry_in and " in " .. output.span(entry.retry_in) or "",
      key
    )
    local line, deferred = entry.line, entry.deferred
    if line then
      local holder = line.held_by and ("; the failure of %s holds it"):format(line.held_by.id or "a message") or ""
      add("", "key %s has %s in its line%s", text.quote(line.key), output.count(line.length, "message"), holder)
    end
    if deferred then
      local times = output.count(deferred.count, "time")
      add("", "deferred %s in %s: %s", times, output.span(deferred.age), text.clip(deferred.reason, 300))
    end
    for _, one in ipairs(entry.journal or {}) do
      add("", "%s", journal.line(one))
    end
    if entry.maybe_undone then
      add("", "or undone or cancelled: each leaves only a done mark")
    elseif entry.undoing then
      add("", "it is being undone: %s", text.clip(entry.undoing, 300))
    end
    for _, name in ipairs(entry.journal and {} or entry.step_order) do
      add("", "step %s is done: %s", name, text.clip(json.encode(entry.steps[name], 255) or "", 200))
    end
    if entry.uncertain then
      add("", "step %s has started, and its outcome is not known", entry.uncertain)
    end
    for _, attempt in ipairs(entry.errors) do
      add("", "attempt %d failed at %s: %s", attempt.attempt, output.time(attempt.at), text.clip(attempt.error, 300))
    end
    if entry.stack[1] then
      add("", "raised at %s, in release %s", table.concat(entry.stack, " from "), entry.release)
    end
  end
end

---@param seen moonpost.Trace
local function describe(seen)
  local rows = {}
  local function add(subject, format, ...)
    rows[#rows + 1] = { subject, format:format(...) }
  end
  for _, record in ipairs(seen.outbox) do
    local refused = record.attempts > 0 and (", refused by the broker %s"):format(output.count(record.attempts, "time"))
      or ""
    local how = record.delayed and "delayed until" or "waiting, due at"
    how = record.line and ("in the line of key %s since"):format(text.quote(record.line.key)) or how
    add("outbox", "%s: %s %s%s", record.route or record.queue, how, output.time(record.due_at), refused)
  end
  if not seen.outbox_complete then
    add("outbox", "too large to search whole")
  end
  describe_consumers(seen, add)
  for _, entry in ipairs(seen.pending) do
    add(entry.consumer, "pending: still in its queue, or handled before its dedupe window (%s)", entry.routing_key)
  end
  for _, entry in ipairs(seen.receipts) do
    local missing = entry.missing[1] and "; none yet from " .. table.concat(entry.missing, ", ") or ""
    add("receipts", "%s: from %s%s", entry.route, table.concat(entry.received, ", "), missing)
  end
  for _, record in ipairs(seen.failures) do
    local owner = record.consumer or record.route or ""
    add("failed store", "%s, stage %s: %s (%s)", owner, record.stage, record.status, text.clip(record.error, 300))
    if record.replaced_at then
      add("", "it got a new body at %s", output.time(record.replaced_at))
    end
  end
  for _, id in ipairs(seen.trace_ids) do
    add("trace id", "%s", id)
  end
  for index, event in ipairs(seen.timeline) do
    local at = ("%s.%03d"):format(output.time(event.at), math.floor(event.at % 1 * 1000 + 0.5) % 1000)
    local detail = event.detail and ": " .. text.clip(event.detail, 300) or ""
    add(index == 1 and "timeline" or "", "%s  %s %s%s", at, event.consumer or event.route, event.event, detail)
  end
  output.table(rows)
end

---@param loop moonpost.Loop
---@param args table
---@return integer status 1 if nothing is known.
function command.run(loop, args)
  local worker <close> = common.open_to_operate(loop, args)
  local seen = trace.read(worker, args.id, args.routing_key)
  if args.json then
    output.json(seen)
  elseif seen.known then
    describe(seen)
  else
    output.line("Nothing is known of %s.", text.quote(args.id))
    output.line "It may be waiting in a queue (see `moonpost status`), be older than the dedupe window, or never have"
    output.line "been sent. For a message from another sender, try --routing-key."
  end
  return seen.known and 0 or 1
end

return command
