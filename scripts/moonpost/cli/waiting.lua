-- `moonpost waiting`: lists and shows the messages that sleep, wait for an event or gather, and ends their waits.

local Pool = require "moonpost.async.pool"
local common = require "moonpost.cli.common"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local journal = require "moonpost.cli.journal"
local json = require("moonpost.native").json
local output = require "moonpost.cli.output"
local text = require "moonpost.text"
local waiting = require "moonpost.operations.waiting"

local AT_ONCE, TABLE_ROWS, BLOCK_ROWS, SHOWN_BODY = 200, 100, 10000, 4000
local HEADING = { "ID", "CONSUMER", "WAIT", "FOR", "KEY", "SINCE", "AGE", "ENDS IN" }
local VERBS = { wake = "woken", cancel = "cancelled" }

local command = {}

---@param parser any
function command.define(parser)
  parser:argument("action", "What to do."):choices { "list", "show", "wake", "cancel" }
  parser:argument("ids", "Messages' ids. All actions but `list` need some, or --all."):args("*"):argname "ID"
  common.define(parser)
  parser:flag("--all", "Every message that the filters match.")
  parser:option("--consumer", "Only this consumer's."):argname "NAME"
  parser:option("--wait", "Only those at the wait of this name."):argname "NAME"
  parser:option("--event", "Only those that wait for this event of `awaits`."):argname "NAME"
  parser:option("--key", "Only those that wait for an event with this key."):argname "KEY"
  parser:option("--older-than", "Only those whose wait began this long ago, as in 2h."):argname "DURATION"
  parser:option("--limit", "At most this many."):argname "N"
  parser:flag("--undo", "Cancel: call the undos of the finished steps.")
  parser:flag("--dry-run", "Say what would be done, and do nothing.")
end

---@param worker moonpost.Worker
---@param args table
---@return fun(): moonpost.WaitingMessage?
local function selection(worker, args)
  local filter = { consumer = args.consumer, wait = args.wait, event = args.event, key = args.key }
  filter.before = args.older_than and worker.host.time() - args.older_than
  local named, seen, count = {}, {}, 0
  for _, id in ipairs(args.ids) do
    local found = seen[id] and {} or waiting.find(worker, id, filter)
    if not (found[1] or seen[id] or args.action == "list") then
      errors.raise("missing", "no waiting message matches the id %s (see `moonpost trace`)", text.quote(id))
    end
    named, seen[id] = table.move(found, 1, #found, #named + 1, named), true
  end
  local others = not args.ids[1] and waiting.each(worker, filter)
  return function()
    count = count + 1
    return count <= (args.limit or count) and (named[count] or others and others()) or nil
  end
end

---Each block is sorted, oldest first, so that a million rows need not be held.
---@param worker moonpost.Worker
---@param args table
local function list(worker, args)
  local most = not (args.all or args.limit) and worker.host.system.isatty(1) and TABLE_ROWS or nil
  local waiters, now, heading = selection(worker, args), worker.host.time(), HEADING
  local waiter = waiters()
  if not waiter then
    return output.line "No waiting messages."
  end
  repeat
    local rows = {}
    while waiter and #rows < (most or BLOCK_ROWS) do
      local wait, ends_at = waiter.wait, waiter.ends_at
      local ends = not ends_at and "never" or ends_at < now and "overdue" or output.span(ends_at - now)
      local awaited = journal.awaited { kind = wait.kind, name = wait.name, events = wait.events, items = wait.count }
      local row = { waiter.id, waiter.consumer, wait.name, awaited, wait.key or "-", output.time(wait.at) }
      row[7], row[8], row.at = output.span(now - wait.at), ends, wait.at
      rows[#rows + 1], waiter = row, waiters()
    end
    table.sort(rows, function(a, b)
      return a.at < b.at or (a.at == b.at and a[1] < b[1])
    end)
    output.table(heading and { heading, table.unpack(rows) } or rows)
    heading = nil
  until most or not (waiter and output.flush())
  if waiter and most then
    output.line("These are %d of them; --older-than finds the oldest, and --all shows every one.", most)
  end
end

---@param worker moonpost.Worker
---@param args table
local function show(worker, args)
  local gap = ""
  for waiter in selection(worker, args) do
    local shown = waiting.detail(worker, waiter)
    local rows = { { "id", shown.id }, { "consumer", shown.consumer }, { "routing key", shown.routing_key } }
    for index, entry in ipairs(shown.journal) do
      rows[#rows + 1] = { index == 1 and "so far" or "", journal.line(entry) }
    end
    rows[#rows + 1] = shown.pending and { "pending", output.count(shown.pending, "item") }
    rows[#rows + 1] = shown.body and { "body", text.clip(shown.body, SHOWN_BODY) }
    io.stdout:write(gap)
    output.table(rows)
    gap = "\n"
  end
  return gap == "" and output.line "No waiting messages." or nil
end

---@param worker moonpost.Worker
---@param args table
---@return integer status
local function change(worker, args)
  local action, verb, refused = args.undo and "undo" or args.action, VERBS[args.action], json.array {}
  local served, pool, count = waiting.served(worker), Pool.new(worker.loop, AT_ONCE), 0
  do
    local progress <close> = output.progress(worker.loop, verb)
    for waiter in selection(worker, args) do
      pool:add(function()
        local _, err = waiting.interrupt(worker, waiter, action, served, args.dry_run)
        refused[#refused + 1] = err and { id = text.utf8(waiter.id), consumer = waiter.consumer, error = err.message }
        count, progress.done = count + (err and 0 or 1), progress.done + 1
      end)
    end
    pool:finish()
  end
  if args.json then
    output.json { [verb] = count, refused = refused, dry_run = args.dry_run == true }
  else
    local done = args.dry_run and "would " .. args.action or args.action == "wake" and "woke" or verb
    output.line("%s %s%s", done, output.count(count, "message"), args.undo and ", for a worker to undo" or "")
    for _, refusal in ipairs(refused) do
      worker.host.log(text.line(("moonpost: %s was not %s: %s"):format(refusal.id, verb, refusal.error)) .. "\n")
    end
  end
  return refused[1] and 1 or 0
end

---@param loop moonpost.Loop
---@param args table
---@return integer? status
function command.run(loop, args)
  local age = args.older_than and duration.parse(args.older_than)
  if args.all and args.ids[1] then
    errors.raise("usage", "give ids or --all, not both")
  elseif args.action ~= "list" and not (args.all or args.ids[1]) then
    errors.raise("usage", "say which messages to %s: give their ids, or --all", args.action)
  elseif args.undo and args.action ~= "cancel" then
    errors.raise("usage", "--undo goes with `cancel`")
  elseif
    args.limit and not string.find(args.limit --[[@as string]], "^%d+$")
  then
    errors.raise("usage", "--limit takes a whole number, not %s", text.quote(args.limit))
  elseif args.older_than and not age then
    errors.raise("usage", "--older-than takes a duration, not %s (try 2h)", text.quote(args.older_than))
  end
  args.limit, args.older_than = tonumber(args.limit), age
  local worker <close> = common.open_to_operate(loop, args)
  if VERBS[args.action] then
    return change(worker, args)
  elseif not args.json then
    return (args.action == "list" and list or show)(worker, args)
  end
  output.json_list(selection(worker, args), function(waiter)
    return (args.action == "list" and waiting.printable or waiting.detail)(worker, waiter)
  end)
end

return command
