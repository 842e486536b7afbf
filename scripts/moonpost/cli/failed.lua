-- `moonpost failed`: list, show, replay, undo and discard the records of the failed store, and write specs from them.

local Failures = require "moonpost.ledger.failures"
local common = require "moonpost.cli.common"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local failed_store = require "moonpost.operations.failures"
local journal = require "moonpost.cli.journal"
local json = require("moonpost.native").json
local output = require "moonpost.cli.output"
local spec_writer = require "moonpost.operations.spec_writer"
local text = require "moonpost.text"

local AT_ONCE, TABLE_ROWS, SHOWN_BODY, SPEC_CASES = 200, 100, 4000, 100
local VERBS = { replay = "replayed", undo = "undone", discard = "discarded" }

local failed = {}

---@param parser any
function failed.define(parser)
  parser:argument("action", "What to do."):choices { "list", "show", "replay", "undo", "discard", "spec" }
  parser:argument("ids", "Messages' ids. All actions but `list` need some, or --all."):args("*"):argname "ID"
  common.define(parser)
  parser:flag("--all", "Every record that the filters match.")
  parser
    :option("--status", "With --all, replay, undo and discard take `failed` ones by default.")
    :choices(Failures.STATUSES)
  parser:option("--consumer", "Only this consumer's, or this route's."):argname "NAME"
  parser:option("--error", "Only those whose error holds this text."):argname "TEXT"
  parser
    :option("--since", "Only those that failed within this time, as in 2h, or since a local date and time.")
    :argname "WHEN"
  parser:option("--limit", "At most this many, newest first."):argname "N"
  parser:flag("--dry-run", "Say what would be done, and do nothing.")
  parser:option("--body", "Replay one record with this file's contents as its body."):argname "FILE"
  parser:mutex(
    parser:flag("--happened", "Replay or undo: take an uncertain step as done."),
    parser:flag("--rerun", "Replay: run an uncertain step again. Undo: take it as not done.")
  )
end

---@param written string
---@param now number
---@return number since
local function since_of(written, now)
  local seconds = duration.parse(written)
  local year, month, day, rest = written:match "^(%d%d%d%d)%-(%d%d)%-(%d%d)(.*)$"
  local hour, minute, second = (rest == "" and "T00:00" or rest or ""):match "^[T ](%d%d):(%d%d):?(%d?%d?)$"
  local date = { year = year, month = month, day = day, hour = hour, min = minute, sec = tonumber(second) or 0 }
  local time = hour and os.time(date)
  -- os.time carries a day that the month lacks into the next.
  if not (seconds or (time and date.day == tonumber(day) and date.month == tonumber(month))) then
    errors.raise(
      "usage",
      '--since takes a duration or a local time, not %s (try 2h or "2030-01-31 08:00")',
      text.quote(written)
    )
  end
  return seconds and now - seconds or time
end

---The records that the arguments select, a page at a time.
---@param worker moonpost.Worker
---@param args table
---@return fun(): moonpost.FailureRecord?
local function selection(worker, args)
  local status = args.status or (args.all and VERBS[args.action] and "failed")
  local filter = { statuses = status and { status } or nil, consumer = args.consumer, error = args.error }
  filter.since = args.since and since_of(args.since, worker.host.time())
  local pages, index, left = failed_store.pages(worker, filter), 0, args.limit or math.huge
  local page = {} ---@type any
  local seen = {}
  for _, id in ipairs(args.ids) do
    local count = #page
    for _, record in ipairs(seen[id] and {} or worker.failures:find(id, worker:deadline())) do
      page[#page + 1] = failed_store.matches(record, filter) and record or nil
    end
    if #page == count and not seen[id] and args.action ~= "list" then
      errors.raise("missing", "no failure record matches the id %s (see `moonpost failed list`)", text.quote(id))
    end
    seen[id] = true
  end
  return function()
    while page and index >= #page do
      page, index = not args.ids[1] and pages() or nil, 0
    end
    index, left = index + 1, left - 1
    return left >= 0 and page and page[index] or nil
  end
end

---@param worker moonpost.Worker
---@param args table
local function list(worker, args)
  local records, rows = selection(worker, args), { { "ID", "CONSUMER", "STAGE", "STATUS", "FAILED AT", "ERROR" } }
  if args.json then
    return output.json_list(records, failed_store.printable)
  end
  local most = not (args.all or args.limit) and worker.host.system.isatty(1) and TABLE_ROWS or math.huge
  for record in records do
    if #rows > most then
      output.table(rows)
      return output.line("These are the newest %d; --all shows every one.", most)
    end
    local status = record.uncertain and "failed (uncertain)"
      or record.status .. (record.replaced_at and " (new body)" or "")
    local owner, reason = record.consumer or record.route or "", text.clip(record.error:match "^[^\n]*", 160)
    rows[#rows + 1] = { record.id, owner, record.stage, status, output.time(record.failed_at), reason }
  end
  output.table(rows[2] and rows or { { "No failure records." } })
end

---@param failure moonpost.Failure
local function describe(failure)
  local shown, rows = failed_store.printable(failure), {}
  for name in ("id consumer route routing_key stage status uncertain round error"):gmatch "%S+" do
    rows[#rows + 1] = failure[name] and { name:gsub("_", " "), failure[name] } or nil
  end
  for index, frame in ipairs(failure.stack) do
    rows[#rows + 1] = { index == 1 and "stack" or "", frame }
  end
  rows[#rows + 1] = failure.release and { "release", failure.release } or nil
  rows[#rows + 1] = { "failed at", output.time(failure.failed_at) }
  for _, attempt in ipairs(failure.errors) do
    rows[#rows + 1] = { "attempt " .. attempt.attempt, output.time(attempt.at) .. "  " .. attempt.error }
  end
  for index, entry in ipairs(failure.journal or {}) do
    rows[#rows + 1] = { index == 1 and "so far" or "", journal.line(entry) }
  end
  for _, name in ipairs(failure.journal and {} or shown.step_order) do
    rows[#rows + 1] = { "step " .. name, "done: " .. json.encode(shown.steps[name], 255) }
  end
  rows[#rows + 1] = failure.body and { "properties", json.encode(shown.properties, 255) } or nil
  rows[#rows + 1] = failure.body and { "body", text.clip(failure.body, SHOWN_BODY) } or nil
  rows[#rows + 1] = failure.resends > 0 and { "sent again", output.count(failure.resends, "time") } or nil
  if failure.replacement then
    rows[#rows + 1] = { "new body at", output.time(failure.replaced_at) .. "; a replay uses it" }
    rows[#rows + 1] = { "new body", text.clip(failure.replacement.body, SHOWN_BODY) }
  end
  output.table(rows)
end

---@param worker moonpost.Worker
---@param args table
local function show(worker, args)
  local records = selection(worker, args)
  if args.json then
    return output.json_list(records, function(record)
      return failed_store.printable(failed_store.detail(worker, record, worker:deadline()))
    end)
  end
  local gap = ""
  for record in records do
    io.stdout:write(gap)
    describe(failed_store.detail(worker, record, worker:deadline()))
    gap = "\n"
  end
end

---@param worker moonpost.Worker
---@param args table
---@param most integer
---@return moonpost.FailureRecord[] records At least one, and at most one more than `most`.
local function few(worker, args, most)
  local records = {}
  for record in selection(worker, args) do
    records[#records + 1] = record
    if #records > most then
      break
    end
  end
  return records[1] and records or errors.raise("missing", "no failure record matches (see `moonpost failed list`)")
end

---@param worker moonpost.Worker
---@param args table
local function write_spec(worker, args)
  local records = few(worker, args, SPEC_CASES)
  if #records > SPEC_CASES then
    errors.raise("limit", "a spec takes at most %d records (add --limit N)", SPEC_CASES)
  end
  local source = spec_writer.write(worker, records)
  if args.json then
    return output.json { spec = source }
  end
  io.stdout:write(source)
end

---@param worker moonpost.Worker
---@param args table
---@return string body Of the file that `--body` names; cut just past the limit.
local function new_body(worker, args)
  local records = few(worker, args, 1)
  if records[2] then
    local owners = ("%s and %s"):format(
      records[1].consumer or records[1].route,
      records[2].consumer or records[2].route
    )
    errors.raise("usage", "--body is for one record, and this id has failed for %s (add --consumer or --error)", owners)
  end
  local file <close>, reason = io.open(args.body, "rb")
  local body, defect = nil, nil
  if file then
    body, defect = file:read(worker.app.limits.body + 1)
  end
  if reason or defect then
    errors.raise("invalid", "--body: %s", reason or args.body .. ": " .. defect)
  end
  return body or ""
end

---@param worker moonpost.Worker
---@param args table
---@return integer status
local function change(worker, args)
  local replaying, step = args.action ~= "discard", args.happened and "happened" or args.rerun and "rerun" or nil
  local verb, refused, count = VERBS[args.action], json.array {}, 0
  local body = args.body and new_body(worker, args)
  if replaying and not args.dry_run then
    worker:start()
  end
  do
    local pool = failed_store.pool(worker, AT_ONCE)
    local progress <close> = output.progress(worker.loop, verb)
    for record in selection(worker, args) do
      pool:add(function()
        local _, err
        if replaying then
          _, err = failed_store[args.action](worker, record, step, args.dry_run, body)
        else
          _, err = failed_store.discard(worker, record, args.dry_run)
        end
        local hint = err and record.uncertain and not step and " (add --happened or --rerun)" or ""
        refused[#refused + 1] = err
          and { id = text.utf8(record.id), consumer = record.consumer, error = err.message .. hint }
        count, progress.done = count + (err and 0 or 1), progress.done + 1
      end, replaying and record.size or 0)
    end
    pool:finish()
  end
  if args.json then
    output.json { [verb] = count, refused = refused, dry_run = args.dry_run == true }
  else
    local done = args.action == "undo" and "began to undo" or verb
    output.line("%s %s", args.dry_run and "would " .. args.action or done, output.count(count, "record"))
    for _, refusal in ipairs(refused) do
      worker.host.log(text.line(("moonpost: %s was not %s: %s"):format(refusal.id, verb, refusal.error)) .. "\n")
    end
  end
  return refused[1] and 1 or 0
end

---@param loop moonpost.Loop
---@param args table
---@return integer? status
function failed.run(loop, args)
  if args.all and args.ids[1] then
    errors.raise("usage", "give ids or --all, not both")
  elseif args.action ~= "list" and not (args.all or args.ids[1]) then
    local verb = args.action == "spec" and "write a spec for" or args.action
    errors.raise("usage", "say which records to %s: give their ids, or --all", verb)
  elseif args.body and (args.action ~= "replay" or #args.ids ~= 1) then
    errors.raise("usage", "--body goes with `replay` and one id")
  elseif args.limit and not tostring(args.limit):find "^%d+$" then
    errors.raise("usage", "--limit takes a whole number, not %s", text.quote(args.limit))
  end
  args.limit = tonumber(args.limit)
  local worker <close> = common.open_to_operate(loop, args)
  local name, app = args.consumer, worker.app
  if name and not (app.consumers[name] or app.routes[name]) then
    -- No refusal, since records outlive a consumer that was removed.
    local advice = text.suggest(name, app.consumers)
    loop.host.log(("moonpost: note: the app has no consumer or route %s (%s)\n"):format(text.quote(name), advice))
  end
  return (({ list = list, show = show, spec = write_spec })[args.action] or change)(worker, args)
end

return failed
