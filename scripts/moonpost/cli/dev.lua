-- `moonpost dev`: a worker that reloads on each save, on private servers unless the environment names others.

local Servers = require "moonpost.servers"
local Signal = require "moonpost.signal"
local common = require "moonpost.cli.common"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local reload = require "moonpost.reload"
local run = require "moonpost.cli.run"
local text = require "moonpost.text"
local watcher = require "moonpost.watcher"

local dev = {}

---@param parser any
function dev.define(parser)
  run.define(parser)
  parser:flag("--test", "Run the specs before each reload, and keep the old code if they fail.")
end

---Starts those of the two servers that no variable names. Closing the result stops them.
---@param worker moonpost.Worker
---@param options { stopped?: boolean, servers?: moonpost.Servers }
---@return table?
local function private_servers(worker, options)
  local folder, note_path = common.dev_paths(worker)
  local servers, settings = Servers.new(worker.loop, folder), {}
  local closer = setmetatable({}, {
    __close = function()
      if next(settings) then
        servers:stop()
        os.remove(note_path)
      end
    end,
  })
  options.servers = servers
  for _, pair in ipairs { { "REDIS_URL", servers.redis }, { "AMQP_URL", servers.rabbitmq } } do
    local name, server = pair[1], pair[2]
    if not (worker:setting(name) or options.stopped) then
      worker.log:info(("starting a private %s on port %d"):format(server.name, server.port), { folder = folder })
      local started, err = server:start()
      if not (started or options.stopped) then
        servers:stop()
        error(err, 0)
      end
      settings[name] = server.url
    end
  end
  options.servers = nil
  if next(settings) then
    for name, value in pairs {
      [note_path] = json.encode { pid = worker.host.pid, settings = settings },
      [folder .. "/.gitignore"] = "*",
    } do
      local file <close>, reason = io.open(name, "wb")
      errors.check(file, reason and errors.new("unavailable", reason)):write(value, "\n")
    end
    worker.options.settings = settings
  end
  return closer
end

---@param loop moonpost.Loop
---@param args table
function dev.run(loop, args)
  local loaded, options = common.load(loop, args), { test = args.test, stop = Signal.new() }
  common.on_stop(loaded, function()
    options.stopped = true
    options.stop:notify()
    if options.servers then
      loop:spawn(options.servers.kill, options.servers)
    end
  end)
  local _ <close> = private_servers(loaded, options)
  if options.stopped then
    return
  end
  local worker <close> = loaded:connect()
  local folder = worker.generation.folder
  function options.on_ready()
    watcher.start(loop, folder, function(paths)
      local relevant = args.test
      for path in pairs(paths) do
        relevant = relevant or not text.starts(path, folder .. "/spec/")
      end
      if relevant and not worker.stopping then
        reload.run(worker, args.test)
      end
    end)
  end
  run.serve(worker, options)
end

return dev
