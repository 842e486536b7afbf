-- `moonpost exec`: a script with the whole API, beside a worker.

local common = require "moonpost.cli.common"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local guard = require "moonpost.app.guard"

local exec = {}

---@param parser any
function exec.define(parser)
  common.define_roles(parser, "producer")
  parser:argument("script", "The Lua file to run."):argname "FILE"
  parser:argument("arguments", "Its arguments, in `arg` and `...`."):args("*"):argname "ARG"
end

---The words after the script's name are the script's, whatever they look like.
---@param words string[]
---@return string[]
function exec.prepare(words)
  local index = 1
  while words[index] and words[index]:find "^%-" and words[index] ~= "--" do
    local valued = words[index] == "--app" or words[index] == "--roles" or words[index] == "--log-level"
    index = index + (valued and 2 or 1)
  end
  if words[index] and words[index] ~= "--" then
    table.insert(words, index, "--")
  end
  return words
end

---@param loop moonpost.Loop
---@param args table
function exec.run(loop, args)
  local worker <close> = common.open(loop, args)
  local generation = worker.generation
  local chunk, reason = generation:compile(args.script, args.script)
  if not chunk then
    return errors.raise("invalid", "%s", reason)
  end
  generation.env.arg = table.move(args.arguments, 1, #args.arguments, 1, { [0] = args.script })
  ---@type moonpost.Scope
  local scope = { worker = worker, generation = generation, pinned = true }
  common.on_stop(worker, function()
    guard.stop(scope, errors.new("cancelled", "the script was stopped by a signal"))
  end, true)
  worker:start()
  if scope.stopped then
    error(scope.stopped, 0)
  end
  local fault = faults.outcome(guard.call(scope, function()
    return chunk(table.unpack(args.arguments))
  end))
  if fault then
    errors.raise("failed", "%s%s", fault.text, fault.trace[2] and "\nstack: " .. table.concat(fault.trace, " < ") or "")
  end
end

return exec
