-- `moonpost reload`. The workers judge their own files, so all that it needs of the app is the name.

local canary = require "moonpost.cli.canary"
local common = require "moonpost.cli.common"
local errors = require "moonpost.errors"
local fleet = require "moonpost.operations.fleet"
local json = require("moonpost.native").json
local names = require "moonpost.app.names"
local output = require "moonpost.cli.output"
local schema = require "moonpost.app.schema"
local text = require "moonpost.text"

local reload = {}

---@param parser any
function reload.define_app(parser)
  common.define(parser)
  parser:option("--name", "The app's name, in place of the one in app.lua."):argname "NAME"
end

---@param parser any
function reload.define(parser)
  reload.define_app(parser)
  parser:flag("--test", "Each worker runs the app's specs first, and keeps its code if they fail.")
  parser:option("--canary", "Try the new code on this share of attempts first, such as 10%."):argname "SHARE"
  parser:option("--for", "How long the canary runs before it is promoted. 2m by default."):argname "DURATION"
end

---@param loop moonpost.Loop
---@param path string
---@param name string
---@return moonpost.Worker stand_in It knows nothing of the app but its name and folder.
local function stand_in(loop, path, name)
  local worker = common.load(loop, { app = { name = name } })
  worker.generation.folder = path:match "^(.*)/" or "."
  worker.options.settings = common.dev_servers(worker)
  return worker
end

---@param worker moonpost.Worker
---@return moonpost.Worker
local function connect(worker)
  worker:connect().ledger:keep_to_control()
  return worker
end

---@param loop moonpost.Loop
---@param path string
---@return string? name One that the file's text holds, and under which a worker runs this file.
local function confirmed_name(loop, path)
  local absolute = loop.host.files.absolute(path)
  for _, name in ipairs(absolute and names.written(path) or {}) do
    local worker <close> = connect(stand_in(loop, path, name))
    for _, report in ipairs(worker.control:workers(worker:deadline())) do
      if
        report.file == text.utf8(absolute --[[@as string]])
      then
        return name
      end
    end
  end
end

---@param loop moonpost.Loop
---@param args table
---@return moonpost.Worker
---@return moonpost.Error? defect Why app.lua does not load here.
function reload.reach(loop, args)
  local path = loop.host.files.kind(args.app) == "folder" and args.app .. "/app.lua" or args.app
  if args.name then
    return connect(stand_in(loop, path, schema.name(args.name, "--name")))
  end
  local loaded, result = pcall(common.load, loop, args, { without_secrets = true })
  if loaded then
    return connect(result)
  elseif not errors.is(result) then
    error(result, 0)
  end
  local _, name = pcall(function()
    return names.declared(stand_in(loop, path, "unknown"), path) or confirmed_name(loop, path)
  end)
  if type(name) ~= "string" then
    errors.raise("invalid", "%s\nno worker was asked, since the app's name is unknown (give it with --name)", result)
  end
  return connect(stand_in(loop, path, name)), result --[[@as moonpost.Error]]
end

---@param loop moonpost.Loop
---@param args table
---@return moonpost.ReloadAnswer[]
local function ask(loop, args)
  local worker <close>, defect = reload.reach(loop, args)
  local answers, silent = fleet.reload(worker, args.test)
  for _, id in ipairs(silent) do
    loop.host.log(("moonpost: note: worker %s fell silent before it answered\n"):format(id))
  end
  if not answers[1] then
    errors.raise(
      "missing",
      "%sno worker of app %s is running",
      defect and defect.message .. "\n" or "",
      worker.app.name
    )
  end
  return answers
end

---@param loop moonpost.Loop
---@param args table
---@return integer status
function reload.run(loop, args)
  local options = canary.options(args)
  if options then
    local worker <close> = reload.reach(loop, args)
    return canary.run(worker, options, args.json)
  end
  local asked, answers = pcall(ask, loop, args)
  if args.json then
    output.json(json.array(asked and answers or {}))
  end
  if not asked then
    error(answers, 0)
  end
  local status = 0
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
  return status
end

return reload
