-- `moonpost keys`: lists the keys that wait and the messages that defer, and lets held keys go on.

local common = require "moonpost.cli.common"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local keys = require "moonpost.operations.keys"
local output = require "moonpost.cli.output"
local text = require "moonpost.text"

local MOST_ROWS = 10000

local command = {}

---@param parser any
function command.define(parser)
  parser:argument("action", "What to do."):choices { "list", "release" }
  parser:argument("consumer", "A consumer. `list` takes all by default."):args("?"):argname "CONSUMER"
  parser:argument("keys", "The keys to release."):args("*"):argname "KEY"
  common.define(parser)
  parser:option("--limit", "List at most this many of each consumer's."):argname("N"):default "20"
end

---Each table that has rows, after an empty line if something stands before it.
---@param seen { lines: moonpost.OwnerLines[]?, deferred: moonpost.Deferred[]? }
---@param after_text boolean
function command.show(seen, after_text)
  local lines, deferred =
    { { "LINE OF", "KEY", "PARKED", "STATE" } }, { { "DEFERRED BY", "ID", "TIMES", "FOR", "REASON" } }
  for _, owner in ipairs(seen.lines or {}) do
    local name, rest = owner.consumer or "(sends)", owner.parked
    for _, line in ipairs(owner.lines) do
      local holder, key = line.held_by, line.key == "" and "(none)" or line.key
      local state = owner.removed and "the app no longer has this consumer"
        or holder
          and ("held by %s: %s"):format(holder.id or "a failure", text.clip(holder.error or "being stored", 80))
      lines[#lines + 1], rest = { name, key, line.length, state or "waiting its turn" }, rest - line.length
    end
    local more = owner.keys - #owner.lines
    lines[#lines + 1] = more > 0 and { name, ("(%d more)"):format(more), rest, "" } or nil
  end
  for index, one in ipairs(seen.deferred or {}) do
    deferred[index + 1] = { one.consumer, one.id, one.count, output.span(one.age), text.clip(one.reason, 80) }
  end
  for _, rows in ipairs { lines, deferred } do
    if rows[2] then
      io.stdout:write(after_text and "\n" or "")
      output.table(rows)
      after_text = true
    end
  end
end

---@param worker moonpost.Worker
---@param args table
---@return integer status 1 if a key was not held.
local function release(worker, args)
  local released = json.array {}
  for _, key in ipairs(args.keys) do
    ---@type boolean, any
    local ok, err = pcall(keys.release, worker, args.consumer, key)
    if ok then
      released[#released + 1] = text.utf8(key)
    else
      worker.host.log(
        ("moonpost: %s\n"):format(errors.is(err) and err.code == "missing" and err.message or error(err, 0))
      )
    end
  end
  if args.json then
    output.json { consumer = text.utf8(args.consumer), released = released }
  elseif released[1] then
    output.line("released %s; the failure stays in the failed store", table.concat(released, ", "))
  end
  return #released == #args.keys and 0 or 1
end

---@param loop moonpost.Loop
---@param args table
---@return integer? status
function command.run(loop, args)
  local most = args.limit:find "^%d+$" and math.tointeger(tonumber(args.limit))
  if not (most and most >= 1 and most <= MOST_ROWS) then
    errors.raise("usage", "--limit takes a whole number from 1 to %d", MOST_ROWS)
  elseif (args.action == "release") ~= (args.keys[1] ~= nil) then
    errors.raise("usage", "try `moonpost keys list [CONSUMER]` or `moonpost keys release CONSUMER KEY...`")
  end
  ---@cast most integer
  local worker <close> = common.open_to_operate(loop, args)
  if args.action == "release" then
    return release(worker, args)
  end
  local seen = keys.list(worker, most, args.consumer)
  if args.json then
    output.json(seen)
  elseif seen.lines[1] or seen.deferred[1] then
    command.show(seen, false)
  else
    output.line "No key has a line, and no message defers."
  end
end

return command
