-- A private PostgreSQL on loopback, with a password.

local Child = require "moonpost.async.child"
local Server = require "moonpost.cli.servers.server"
local errors = require "moonpost.errors"
local native = require "moonpost.native"

local STOP_SECONDS, NOBODY = 20, "65534"

---@class moonpost.PostgresServer: moonpost.Server
---@field private password string
local Postgres = setmetatable({ name = "PostgreSQL", ready_text = "ready to accept connections" }, Server)
Postgres.__index = Postgres

---@param loop moonpost.Loop
---@param options moonpost.ServerOptions
---@return moonpost.PostgresServer server Not started yet.
function Postgres.new(loop, options)
  local self, host = Server.new(Postgres, loop, options), loop.host
  -- An installation of the broker and Redis need not have it.
  self.prefix = self.prefix and host.files.kind(self.prefix .. "/bin/initdb") and self.prefix or nil
  self.password = Child.output(options.folder .. "/password"):match ".+"
    or options.password
    or native.hex(host.random(16))
  self.url = ("postgres://moonpost:%s@127.0.0.1:%d/postgres"):format(native.url_encode(self.password), self.port)
  return self
end

---PostgreSQL refuses to run as root, and as another user it may not get through to a folder of root's. So root's data
---is kept in a temporary folder, which a file in the usual place names.
---@param host moonpost.Host
---@param folder string
---@return string folder For `new`.
function Postgres.place(host, folder)
  if host.system.uid ~= 0 then
    return folder
  end
  local note = folder .. ".folder"
  local noted = Child.output(note)
  if noted == "" or host.files.kind(noted) ~= "folder" then
    local made, reason = host.files.temporary_folder "moonpost-postgres"
    noted = made or errors.raise("unavailable", "cannot make a folder for PostgreSQL: %s (check TMPDIR)", reason)
    host.files.make_folder(note:match "^(.*)/", true)
    local file <close> = assert(io.open(note, "wb"))
    file:write(noted)
  end
  return noted
end

---@private
---@param ... string
---@return string[] argv
function Postgres:unprivileged(...)
  if self.loop.host.system.uid == 0 then
    return { "setpriv", "--reuid=" .. NOBODY, "--regid=" .. NOBODY, "--clear-groups", "--pdeathsig=QUIT", ... }
  end
  return { ... }
end

---@private
---@param argv string[]
---@return true?
---@return moonpost.Error?
function Postgres:must(argv)
  local result, err = Child.run(self.loop, { argv = argv, cwd = self.folder })
  if result and result.status ~= 0 then
    return nil, errors.new("unavailable", "PostgreSQL cannot be set up: " .. result.stderr)
  end
  return result and true, err
end

---@protected
---@return moonpost.ProcessOptions?
---@return moonpost.Error?
function Postgres:prepare()
  local host, folder, folders = self.loop.host, self.folder, {}
  -- Debian keeps each version's programs off the PATH.
  for _, version in ipairs(host.files.list "/usr/lib/postgresql" or {}) do
    table.insert(folders, 1, ("lib/postgresql/%s/bin"):format(version))
  end
  local initdb, missing = self:find({ "initdb" }, folders, "postgresql")
  if not initdb then
    return nil, missing
  end
  local lines = { "listen_addresses = '127.0.0.1'", "port = " .. self.port, "unix_socket_directories = ''" }
  table.move({ "data_directory = 'data'", "lc_messages = 'C'" }, 1, 2, #lines + 1, lines)
  ---@type any, moonpost.Error?
  local ready, err = self:configure("postgresql.conf", lines)
  if ready then
    local file <close> = assert(io.open(folder .. "/password", "wb"))
    file:write(self.password)
  end
  if ready and host.system.uid == 0 then
    ready, err = self:must { "chown", "-R", NOBODY .. ":" .. NOBODY, folder }
  end
  if ready and not host.files.kind(folder .. "/data") then
    -- It is made under another name, so that a start that is cut short leaves nothing half made.
    host.files.remove(folder .. "/new")
    local flags =
      { "--username=moonpost", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C" }
    ready, err = self:must(self:unprivileged(initdb, "new", "--no-sync", table.unpack(flags)))
    ready = ready and assert(os.rename(folder .. "/new", folder .. "/data"))
  end
  if not ready then
    return nil, err
  end
  local files = { "--hba-file=data/pg_hba.conf", "--ident-file=data/pg_ident.conf" }
  local program = initdb:match "^(.*)/" .. "/postgres"
  return { argv = self:unprivileged(program, "--config-file=postgresql.conf", table.unpack(files)) }
end

---SIGTERM would wait for the clients to leave, and SIGKILL would leave shared memory behind.
function Postgres:kill()
  if self:running() then
    self.child:signal "INT"
    self.child:signal "CONT"
    self.child:wait(STOP_SECONDS)
  end
  Server.kill(self)
end

Postgres.stop = Postgres.kill

return Postgres
