-- What the commands that work on an app share: their options, and a worker that is stopped when they end.

local Worker = require "moonpost.worker"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local stand_ins = require "moonpost.app.stand_ins"
local text = require "moonpost.text"

-- Someone is waiting at a prompt, so a server that is away is reported soon.
local PROMPT_SECONDS = 5

local common = {}

---@param parser any
---@param json_help? string
function common.define(parser, json_help)
  parser:option("--app", "The app to read."):argname("FILE"):default "app.lua"
  parser:flag("--json", json_help or "Print the result as JSON.")
end

---@param parser any
---@param default string
function common.define_roles(parser, default)
  common.define(parser, "Write the log as JSON lines.")
  parser:option("--roles", "The roles to run, apart by commas."):argname("A,B"):default(default)
  parser:option("--log-level", "Wins over MOONPOST_LOG_LEVEL."):choices { "debug", "info", "warn", "error" }
end

---Where `moonpost dev` keeps its private servers, and the file that names them for the other commands.
---@param worker moonpost.Worker
---@return string folder
---@return string file
function common.dev_paths(worker)
  local folder = worker.generation.folder .. "/.moonpost"
  return folder, folder .. "/servers.json"
end

---@param worker moonpost.Worker
---@return table<string, string>? settings The URLs of the private servers, while the `moonpost dev` that has them runs.
function common.dev_servers(worker)
  local file <close> = io.open(select(2, common.dev_paths(worker)), "rb")
  local note = file and json.decode(file:read "a" or "")
  local pid = type(note) == "table" and math.tointeger(note.pid)
  -- In a container, a `dev` that was killed may well have had this very pid.
  if pid and pid ~= worker.host.pid and worker.host.process.alive(pid) then
    return note.settings
  end
end

---Loads the app, and touches no server.
---@param loop moonpost.Loop
---@param args table
---@param extra? { globals: table?, wrap_require: function?, without_secrets: boolean? } As in moonpost.WorkerOptions.
---@return moonpost.Worker
function common.load(loop, args, extra)
  local roles, path = {}, args.app
  for role in (args.roles or ""):gmatch "[^,%s]+" do
    roles[#roles + 1] = role
  end
  if args.roles and not roles[1] then
    errors.raise("usage", "--roles names no role (try some of: %s)", table.concat(Worker.ROLES, ","))
  end
  loop.host.system.limit_memory(512 << 20)
  local worker = Worker.new(loop, {
    app = type(path) == "string" and loop.host.files.kind(path) == "folder" and path .. "/app.lua" or path,
    roles = roles,
    globals = extra and extra.globals,
    wrap_require = extra and extra.wrap_require,
    without_secrets = extra and extra.without_secrets,
    server_timeout = not args.roles and PROMPT_SECONDS or nil,
    log_format = args.roles and args.json and "json" or nil,
    log_level = args.log_level or (not args.roles and not loop.host.getenv "MOONPOST_LOG_LEVEL" and "error" or nil),
  })
  worker.options.settings = common.dev_servers(worker)
  return worker
end

---A worker with its clients. Keep it in a `<close>` variable, which stops it.
---@param loop moonpost.Loop
---@param args table
---@return moonpost.Worker
function common.open(loop, args)
  return common.load(loop, args):connect()
end

---Like `open`, for an operator's commands: they are needed most while a handler's file is broken, and they run
---where the workers' secrets are not.
---@param loop moonpost.Loop
---@param args table
---@return moonpost.Worker
function common.open_to_operate(loop, args)
  local loaded, result = pcall(common.load, loop, args, { without_secrets = true })
  if loaded then
    return result:connect()
  end
  local made = {}
  local excused, worker =
    pcall(common.load, loop, args, { wrap_require = stand_ins.wrapper(made), without_secrets = true })
  if not (excused and stand_ins.are_handlers(made, worker.app)) then
    error(result, 0)
  end
  loop.host.log(("moonpost: warning: a handler does not load: %s\n"):format(text.line(tostring(result))))
  return worker:connect()
end

---Calls back on each of these signals.
---@param loop moonpost.Loop
---@param names ("TERM"|"INT"|"HUP")[]
---@param callback fun(name: string) Must not wait.
---@param urgent? boolean They end the process if the loop is held up.
function common.on_signal(loop, names, callback, urgent)
  for _, name in ipairs(names) do
    local watch = {} -- The callback holds this, which keeps the watcher from being collected.
    local id = loop:watch(function()
      callback(watch.name)
    end)
    watch.name, watch.watcher = name, loop.host.system.signal(id, name, urgent)
  end
end

---Calls back on the first SIGTERM or SIGINT. A second one ends the process at once, which loses nothing either.
---@param worker moonpost.Worker
---@param callback fun() Must not wait.
---@param urgent? boolean For code with no CPU limit, which may never let the loop see the signal.
function common.on_stop(worker, callback, urgent)
  local asked = false
  common.on_signal(worker.loop, { "TERM", "INT" }, function(name)
    if asked and name == "INT" then
      os.exit(1)
    elseif not asked then
      asked = true
      worker.log:info("stopping", { signal = "SIG" .. name })
      callback()
    end
  end, urgent)
end

---@param app moonpost.AppSpec
---@param name string
function common.need_consumer(app, name)
  if not app.consumers[name] then
    errors.raise("invalid", "unknown consumer %s (%s)", text.quote(name), text.suggest(name, app.consumers))
  end
end

return common
