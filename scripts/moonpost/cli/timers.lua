-- `moonpost timers`: lists the app's timers, and pauses, resumes or runs some.

local common = require "moonpost.cli.common"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local output = require "moonpost.cli.output"
local text = require "moonpost.text"
local timers = require "moonpost.operations.timers"

local command = {}

---@param parser any
function command.define(parser)
  parser:argument("action", "What to do."):choices { "list", "pause", "resume", "run" }
  parser:argument("timers", "Timers of the app."):args("*"):argname "TIMER"
  common.define(parser)
end

---@param list moonpost.TimerStatus[]
function command.show(list)
  local rows = { { "TIMER", "SCHEDULE", "NEXT", "STATE" } }
  for index, timer in ipairs(list) do
    local state = (timer.paused and "paused" or "on") .. (timer.asked and "; a run is asked for" or "")
    rows[index + 1] = { timer.name, timer.schedule, timer.next_at and output.time(timer.next_at) or "-", state }
  end
  output.table(rows[2] and rows or { { "The app has no timers." } })
end

---@param worker moonpost.Worker
---@param action string
---@param name string
---@return "paused"|"resumed"|"started"|"asked"
local function act(worker, action, name)
  if action == "run" then
    return timers.run(worker, name) and "started" or "asked"
  end
  worker.control:mark_timer("paused", name, action == "pause", worker:deadline())
  return action == "pause" and "paused" or "resumed"
end

---@param loop moonpost.Loop
---@param args table
function command.run(loop, args)
  if (args.action == "list") == (args.timers[1] ~= nil) then
    errors.raise("usage", "try `moonpost timers list`, or `pause`, `resume` or `run` with a timer's name")
  end
  local worker <close> = common.open_to_operate(loop, args)
  if args.action == "list" then
    local list = timers.list(worker, worker:deadline())
    if args.json then
      return output.json { timers = list }
    end
    return command.show(list)
  end
  local specs, result = worker.app.timers, {}
  for _, name in ipairs(args.timers) do
    if not specs[name] then
      errors.raise("invalid", "unknown timer %s (%s)", text.quote(name), text.suggest(name, specs))
    end
  end
  for _, name in ipairs(args.timers) do
    local outcome = act(worker, args.action, name)
    result[outcome] = result[outcome] or json.array {}
    table.insert(result[outcome], name)
    if not args.json then
      output.line(outcome == "asked" and "%s for %s, which runs once a worker is free for it" or "%s %s", outcome, name)
    end
  end
  if args.json then
    output.json(result)
  end
end

return command
