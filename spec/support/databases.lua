-- Private PostgreSQL and MariaDB servers on loopback, and an empty database on one of them for each spec.

local Pool = require "moonpost.clients.sql.pool"
local Process = require "spec.support.process"
local Server = require "moonpost.cli.servers.server"
local certificates = require "spec.support.certificates"
local client = require "moonpost.clients.sql"
local host = require "moonpost.host"
local scope = require "spec.support.scope"
local scratch = require "spec.support.scratch"
local task = require "moonpost.async.task"

local PASSWORD = "sesame4711"

local function must(argv, options)
  local result = Process.run(argv, options)
  assert(result.status == 0, ("%s failed: %s%s"):format(table.concat(argv, " "), result.stdout, result.stderr))
end

local Postgres = setmetatable({ name = "PostgreSQL", ready_text = "ready to accept connections" }, Server)
Postgres.__index = Postgres

-- PostgreSQL refuses to run as root.
local function unprivileged(...)
  if host.system.uid == 0 then
    return { "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig=QUIT", ... }
  end
  return { ... }
end

function Postgres:prepare()
  local folders = {}
  for _, version in ipairs(host.files.list "/usr/lib/postgresql" or {}) do
    table.insert(folders, 1, ("lib/postgresql/%s/bin"):format(version))
  end
  local bin = assert(self:find({ "initdb" }, folders, "postgresql")):match "^(.*)/"
  local folder, data = self.folder, self.folder .. "/data"
  if not host.files.kind(data) then
    scratch.write(folder .. "/password", PASSWORD)
    for name, path in pairs(self.options.certificate) do
      scratch.write(folder .. "/" .. name, scratch.read(path))
    end
    must { "chmod", "600", folder .. "/key" }
    if host.system.uid == 0 then
      must { "chown", "-R", "65534:65534", folder }
    end
    local login = { "--username=moonpost", "--pwfile=password", "--auth=scram-sha-256" }
    local argv = unprivileged(bin .. "/initdb", data, "--no-sync", "--encoding=UTF8", "--locale=C", table.unpack(login))
    must(argv, { cwd = folder })
  end
  local file = assert(self:configure("postgresql.conf", {
    "listen_addresses = '127.0.0.1'",
    "port = " .. self.port,
    ("unix_socket_directories = '%s'"):format(folder),
    ("data_directory = '%s'"):format(data),
    ("hba_file = '%s/pg_hba.conf'"):format(data),
    ("ident_file = '%s/pg_ident.conf'"):format(data),
    "ssl = on",
    ("ssl_cert_file = '%s/cert'"):format(folder),
    ("ssl_key_file = '%s/key'"):format(folder),
    "fsync = " .. (self.options.durable and "on" or "off"),
  }))
  must { "chmod", "644", file }
  self.socket = folder
  return { argv = unprivileged(bin .. "/postgres", "--config-file=" .. file) }
end

-- SIGTERM would wait for the clients to leave, and SIGKILL would leave shared memory behind.
function Postgres:kill()
  if self:running() then
    self.child:signal "INT"
    self.child:signal "CONT"
    self.child:wait(20)
  end
  Server.kill(self)
end

Postgres.stop = Postgres.kill

local MariaDB = setmetatable({ name = "MariaDB", ready_text = "ready for connections" }, Server)
MariaDB.__index = MariaDB

function MariaDB:prepare()
  local folder, data = self.folder, self.folder .. "/data"
  local program = assert(self:find({ "mariadbd" }, { "sbin" }, "mariadb-server"))
  self.socket = folder .. "/socket"
  local lines = {
    "[mariadbd]",
    "datadir = " .. data,
    "tmpdir = " .. folder,
    "socket = " .. self.socket,
    "bind-address = 127.0.0.1",
    "port = " .. self.port,
    "skip-name-resolve",
    "character-set-server = utf8mb4",
    "max-allowed-packet = 64M",
    "innodb-log-file-size = " .. (self.options.durable and "96M" or "16M"),
    "innodb-flush-log-at-trx-commit = " .. (self.options.durable and 1 or 2),
    "debug-no-sync = " .. (self.options.durable and "OFF" or "ON"),
    host.system.uid == 0 and "user = root" or "",
  }
  if not host.files.kind(data) then
    local install = assert(self:find({ "mariadb-install-db" }, { "bin" }, "mariadb-server"))
    must { install, "--defaults-file=" .. assert(self:configure("my.cnf", lines)), "--skip-test-db" }
  end
  local grant = ("GRANT ALL ON *.* TO moonpost@'%%' IDENTIFIED BY '%s';\n"):format(PASSWORD)
  lines[#lines + 1] = "init-file = " .. scratch.write(folder .. "/init.sql", grant)
  lines[#lines + 1] = "ssl-cert = " .. self.options.certificate.cert
  lines[#lines + 1] = "ssl-key = " .. self.options.certificate.key
  return { argv = { program, "--defaults-file=" .. assert(self:configure("my.cnf", lines)) } }
end

local databases = { DIALECTS = { "postgres", "mysql" }, PASSWORD = PASSWORD }

-- A started server of the current block's own. Options: `durable` commits, and a `certificate` for its TLS.
function databases.server(dialect, options)
  options = options or {}
  options.folder, options.certificate = scratch.folder(), options.certificate or certificates().server
  local server = Server.new(dialect == "postgres" and Postgres or MariaDB, task.current().loop, options)
  -- MOONPOST_SERVERS picks the broker and Redis only.
  server.prefix = nil
  server.url = ("%s://moonpost:%s@127.0.0.1:%d/%s"):format(dialect, PASSWORD, server.port, dialect)
  scope.cleanup(function()
    server:kill()
  end)
  return assert(server:start())
end

local Database = {}
Database.__index = Database

-- A spec's own connections to the database of a URL.
function databases.connect(url)
  local pool = Pool.new(task.current().loop, client.target(host, url))
  scope.cleanup(function()
    pool:close()
  end)
  return setmetatable({ url = url, pool = pool, dialect = pool.target.dialect }, Database)
end

function Database:query(...)
  return client.run(self.pool, self.pool:statement(...)).rows
end

-- The only column of the first row.
function Database:value(...)
  return select(2, next(self:query(...)[1] or {}))
end

-- A new, empty database with its `url`, on the given server or else on one that the run shares. On PostgreSQL it is a
-- schema, which is much quicker to make.
function databases.new(dialect, server)
  server = server or scope.once(dialect, function()
    return databases.server(dialect)
  end)
  local name, admin = scratch.name "db", databases.connect(server.url)
  admin:query("CREATE SCHEMA " .. name)
  admin.pool:close()
  local url = dialect == "postgres" and server.url .. "?options=-csearch_path%3D" .. name
    or server.url:gsub("%w+$", name)
  local database = databases.connect(url)
  database.server = server
  return database
end

-- The URL with more options, such as "pool=2&timeout=1s".
function Database:with(options)
  return self.url .. (self.url:find "?" and "&" or "?") .. options
end

return databases
