-- `moonpost reload`.

local common = require "moonpost.cli.common"
local errors = require "moonpost.errors"
local fleet = require "moonpost.fleet"
local json = require("moonpost.native").json
local output = require "moonpost.cli.output"

local reload = {}

---@param parser any
function reload.define(parser)
  common.define(parser)
  parser:flag("--test", "Each worker runs the app's specs first, and keeps its code if they fail.")
end

---@param loop moonpost.Loop
---@param args table
---@return integer status
function reload.run(loop, args)
  local loaded, worker = pcall(common.open, loop, args)
  if not loaded then
    local message = "%s\nno worker was asked to reload, so each keeps its generation"
    if args.json then
      output.json(json.array {})
    end
    error(errors.is(worker) and errors.new("invalid", message:format(worker)) or worker, 0)
  end
  local _ <close> = worker
  local answers, status = fleet.reload(worker, args.test), 0
  if args.json then
    output.json(json.array(answers))
  end
  for _, answer in ipairs(answers) do
    status = answer.ok and status or 1
    if not args.json then
      output.line(
        answer.ok and "%s took generation %d" or "%s refused, and keeps generation %d:",
        answer.worker,
        answer.generation
      )
      for line in (answer.error or ""):gmatch "[^\n]+" do
        output.line("  %s", line)
      end
    end
  end
  if not answers[1] then
    errors.raise("missing", "no worker of app %s is running", worker.app.name)
  end
  return status
end

return reload
