-- `moonpost dev`: a worker that reloads on each save, on private servers unless the environment names others.

local Condition = require "moonpost.async.condition"
local Servers = require "moonpost.cli.servers"
local common = require "moonpost.cli.common"
local database = require "moonpost.cli.servers.database"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local reload = require "moonpost.worker.reload"
local run = require "moonpost.cli.run"
local task = require "moonpost.async.task"
local text = require "moonpost.text"
local watcher = require "moonpost.app.watcher"

local ADMIN, WEBHOOKS = "127.0.0.1:8479", "127.0.0.1:8480"

local dev = {}

---@param parser any
function dev.define(parser)
  run.define(parser)
  parser:flag("--test", "Run the specs before each reload, and keep the old code if they fail.")
end

---@param worker moonpost.Worker
---@param settings table<string, string>
local function write_note(worker, settings)
  local folder, note_path = common.dev_paths(worker)
  worker.host.files.make_folder(folder, true)
  for name, value in pairs {
    [note_path] = json.encode { pid = worker.host.pid, settings = settings },
    [folder .. "/.gitignore"] = "*",
  } do
    local file <close>, reason = io.open(name, "wb")
    errors.check(file, reason and errors.new("unavailable", reason)):write(value, "\n")
  end
end

---Starts those of the servers that the app needs and no variable names. Closing the result stops them.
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
  local needed = {}
  for _, pair in ipairs { { "REDIS_URL", servers.redis }, { "AMQP_URL", servers.rabbitmq } } do
    if not worker:setting(pair[1]) then
      settings[pair[1]], needed[#needed + 1] = pair[2].url, pair[2]
    end
  end
  local databases = database.needed(worker)
  if #databases > 0 then
    servers.postgres = database.server(worker, folder, databases, settings)
    table.insert(needed, 1, servers.postgres)
  end
  if needed[1] then
    -- Written first, so that a `send` while RabbitMQ still starts finds the outbox.
    write_note(worker, settings)
    worker.options.settings = settings
  end
  options.servers = servers
  for _, server in ipairs(needed) do
    if not options.stopped then
      worker.log:info(("starting a private %s on port %d"):format(server.name, server.port), { folder = folder })
      local started, err = server:start()
      if started and server == servers.postgres then
        started, err = pcall(database.furnish, worker, server.url, databases)
      end
      if not (started or options.stopped) then
        local _ <close> = closer
        error(err, 0)
      end
    end
  end
  options.servers = nil
  return closer
end

---An `io` library that notes the files which a load reads, such as templates: they are the app's files too.
---@param files moonpost.Files
---@param read table<string, true> By absolute path.
---@return table
local function noting_io(files, read)
  local library = setmetatable({}, { __index = io })
  for _, name in ipairs { "open", "lines" } do
    library[name] = function(...)
      local path, mode = ...
      local scope = task.current().scope
      local writes = name == "open" and tostring(mode):find "[wa+]"
      local loading = scope and not scope.generation.app
      local absolute = loading and not writes and type(path) == "string" and files.absolute(path)
      if absolute then
        read[absolute] = true
      end
      return io[name](...)
    end
  end
  return library
end

---@param worker moonpost.Worker
---@param read table<string, true>
---@param test? boolean
local function reload_on_save(worker, read, test)
  local folder = worker.generation.folder
  local function wanted(path)
    if path:find "%.lua$" then
      return test or not text.starts(path, folder .. "/spec/")
    end
    return read[worker.host.files.absolute(path) or path] == true
  end
  local trouble = watcher.start(worker.loop, folder, wanted, function()
    if not worker.stopping then
      reload.run(worker, test)
    end
  end)
  if trouble then
    worker.log:warn(("some saves will go unseen: %s (use `moonpost reload`)"):format(trouble))
  end
end

---@param loop moonpost.Loop
---@param args table
function dev.run(loop, args)
  local read, options = {}, { test = args.test, stop = Condition.new(), admin = ADMIN, webhooks = WEBHOOKS }
  local loaded = common.load(loop, args, { globals = { io = noting_io(loop.host.files, read) } })
  -- Servers take seconds to start, and a save in that time counts.
  reload_on_save(loaded, read, args.test)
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
  run.serve(worker, options)
end

return dev
