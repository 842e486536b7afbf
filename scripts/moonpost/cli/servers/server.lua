-- What the private servers share: finding the program, and its life from start to stop, restart included.

local Child = require "moonpost.async.child"
local errors = require "moonpost.errors"
local task = require "moonpost.async.task"

local START_SECONDS = 120
local STOP_SECONDS = 20
local POLL_SECONDS = 0.02
local EXCERPT_BYTES = 1500

---@class moonpost.ServerTls
---@field ca string
---@field cert string
---@field key string
---@field verify? boolean Clients must show a certificate.

---@class moonpost.ServerOptions
---@field folder string Holds its configuration, data and log; made if it is missing.
---@field port? integer A free one by default.
---@field password? string
---@field tls? moonpost.ServerTls Adds a TLS listener, named by `tls_url`.
---@field config? string[] More lines for its configuration file. They are read again at each start.
---@field env? table<string, string> More variables for its process.
---@field cluster? { epmd_port: integer, cookie: string } Lets RabbitMQ nodes find each other. The caller runs the epmd.
---@field management? boolean Adds RabbitMQ's management API on loopback, named by `management_url`.
---@field sentinel? boolean Runs Redis as a sentinel.
---@field prefix? string An installation with `bin/` and `lib/`; by default MOONPOST_SERVERS, or else the system's.

---@class moonpost.Server
---@field name string
---@field url string
---@field port integer
---@field tls_url? string
---@field tls_port? integer
---@field pid? integer
---@field folder string
---@field options moonpost.ServerOptions
---@field log_file string
---@field protected loop moonpost.Loop
---@field protected prefix? string
---@field protected path string The PATH of its processes.
---@field protected ready_text string What it prints once it takes connections.
---@field protected prepare fun(self: moonpost.Server): moonpost.ProcessOptions?, moonpost.Error?
---@field protected helper? moonpost.Child A process that `prepare` started, and that ends with the server.
---@field protected child? moonpost.Child
---@field private log_start integer
local Server = {}
Server.__index = Server

---@param class table
---@param loop moonpost.Loop
---@param options moonpost.ServerOptions
---@return any server
function Server.new(class, loop, options)
  local host = loop.host
  local prefix, path = options.prefix or host.getenv "MOONPOST_SERVERS", host.getenv "PATH" or "/usr/bin:/bin"
  prefix = prefix and prefix ~= "" and (host.files.absolute(prefix) or prefix) or nil
  return setmetatable({
    loop = loop,
    options = options,
    folder = options.folder,
    port = options.port or host.system.free_port(),
    tls_port = options.tls and host.system.free_port(),
    prefix = prefix,
    path = prefix and prefix .. "/bin:" .. path or path,
  }, class)
end

---The first of these programs that exists. A named installation is never mixed with the system's.
---@protected
---@param names string[]
---@param folders string[] Looked at first, below the installation or else below /usr.
---@param package string
---@return string? path
---@return moonpost.Error?
function Server:find(names, folders, package)
  local places = {}
  for _, folder in ipairs(folders) do
    places[#places + 1] = (self.prefix or "/usr") .. "/" .. folder
  end
  for folder in (self.prefix and self.prefix .. "/bin" or self.path):gmatch "[^:]+" do
    places[#places + 1] = folder
  end
  for _, place in ipairs(places) do
    for _, name in ipairs(names) do
      if self.loop.host.files.kind(place .. "/" .. name) == "file" then
        return place .. "/" .. name
      end
    end
  end
  local advice = self.prefix and ("in %s (install it there, or unset MOONPOST_SERVERS)"):format(self.prefix)
    or ("(on Debian: apt-get install %s)"):format(package)
  return nil, errors.new("missing", ("%s is not installed %s"):format(self.name, advice))
end

---Writes a configuration file: our lines, then the caller's.
---@protected
---@param name string
---@param lines string[]
---@return string? path
---@return moonpost.Error?
function Server:configure(name, lines)
  local path = self.folder .. "/" .. name
  local file <close>, reason = io.open(path, "wb")
  if not file then
    return nil, errors.new("unavailable", ("cannot write the configuration of %s: %s"):format(self.name, reason))
  end
  file:write(table.concat(lines, "\n"), "\n", table.concat(self.options.config or {}, "\n"), "\n")
  return path
end

---Starts it without waiting, so that several servers can boot at once. `start` then waits for it.
---@return boolean?
---@return moonpost.Error?
function Server:launch()
  if self:running() then
    return true
  end
  self:kill()
  local files = self.loop.host.files
  local made, reason = files.make_folder(self.folder, true)
  if not made then
    return nil, errors.new("unavailable", ("cannot make a folder for %s: %s"):format(self.name, reason))
  end
  self.folder = assert(files.absolute(self.folder))
  self.log_file = self.folder .. "/server.log"
  self.log_start = #Child.output(self.log_file)
  local process, err = self:prepare()
  if process then
    -- In a group of its own, Ctrl-C reaches only us, and we stop our work before its servers.
    process.group, process.cwd, process.stdout, process.stderr = true, self.folder, self.log_file, self.log_file
    process.env = process.env or {}
    for name, value in pairs(self.options.env or {}) do
      process.env[name] = value
    end
    self.child, err = Child.start(self.loop, process)
  end
  if not self.child then
    self:kill()
    return nil, err
  end
  self.pid = self.child.pid
  return true
end

---@return boolean
function Server:running()
  return self.child ~= nil and not self.child:status()
end

---@return string log What it has printed since it was last started.
function Server:log()
  return self.log_file and Child.output(self.log_file, self.log_start) or ""
end

---Returns once it takes connections. After a stop or a kill, it has the same port and data as before.
---@return moonpost.Server?
---@return moonpost.Error?
function Server:start()
  local launched, err = self:launch()
  if not launched then
    return nil, err
  end
  local deadline = self.loop.now() + START_SECONDS
  -- Its own word, unlike an open port, cannot come from some other program, and needs no password or certificate.
  while not self:log():find(self.ready_text, 1, true) do
    if not self:running() or self.loop.now() > deadline then
      local cause = self:running() and ("was not ready after %ds"):format(START_SECONDS) or "ended as it started"
      self:kill()
      -- RabbitMQ follows the cause with pages of crash reports.
      local log = self:log()
      local excerpt = (log:match "%[error%].*" or log:sub(-EXCERPT_BYTES)):sub(1, EXCERPT_BYTES)
      local message = ("%s %s; from %s:\n%s"):format(self.name, cause, self.log_file, excerpt)
      return nil, errors.new("unavailable", message)
    end
    task.sleep(POLL_SECONDS)
  end
  return self
end

---"STOP" freezes it, and "CONT" lets it go on.
---@param name "STOP"|"CONT"
function Server:signal(name)
  if self.child then
    self.child:signal(name)
  end
end

---Ends it as a crash would.
function Server:kill()
  for _, child in pairs { self.child, self.helper } do
    child:kill()
  end
  self.child, self.helper, self.pid = nil, nil, nil
end

---Ends it in good order. One that has not finished booting has nothing to save.
function Server:stop()
  if self.child and self:log():find(self.ready_text, 1, true) then
    self.child:stop(STOP_SECONDS)
  end
  self:kill()
end

---@return moonpost.Server?
---@return moonpost.Error?
function Server:restart()
  self:stop()
  return self:start()
end

return Server
