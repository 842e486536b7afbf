-- Private PostgreSQL and MariaDB or MySQL servers on loopback, and an empty database on one of them for each spec.

local Pool = require "moonpost.clients.sql.pool"
local Postgres = require "moonpost.cli.servers.postgres"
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

local function postgres(options)
  local folder = options.folder
  for name, path in pairs(options.certificate) do
    scratch.write(folder .. "/" .. name, scratch.read(path))
  end
  must { "chmod", "600", folder .. "/key" }
  options.password, options.config =
    PASSWORD, {
      ("unix_socket_directories = '%s'"):format(folder),
      "ssl = on",
      ("ssl_cert_file = '%s/cert'"):format(folder),
      ("ssl_key_file = '%s/key'"):format(folder),
      "fsync = " .. (options.durable and "on" or "off"),
      "deadlock_timeout = 100ms",
      "max_connections = 200",
      table.unpack(options.config or {}),
    }
  local server = Postgres.new(task.current().loop, options)
  server.socket = folder
  return server
end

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

-- MySQL itself, where MOONPOST_SERVERS has it.
local MySQL = setmetatable({ name = "MySQL", ready_text = "ready for connections" }, Server)
MySQL.__index = MySQL

function MySQL:prepare()
  local folder, program = self.folder, self.prefix .. "/bin/mysqld"
  self.socket = folder .. "/socket"
  local lines = {
    "[mysqld]",
    "datadir = " .. folder .. "/data",
    "tmpdir = " .. folder,
    "socket = " .. self.socket,
    "bind-address = 127.0.0.1",
    "port = " .. self.port,
    "mysqlx = OFF",
    "skip-name-resolve",
    "performance-schema = OFF",
    "innodb-flush-log-at-trx-commit = " .. (self.options.durable and 1 or 2),
    "sync-binlog = " .. (self.options.durable and 1 or 0),
    "ssl-cert = " .. self.options.certificate.cert,
    "ssl-key = " .. self.options.certificate.key,
    host.system.uid == 0 and "user = root" or "",
  }
  if not host.files.kind(folder .. "/data") then
    local defaults = "--defaults-file=" .. assert(self:configure("my.cnf", lines))
    must({ program, defaults, "--initialize-insecure" }, { timeout = 300 })
  end
  local user = "CREATE USER IF NOT EXISTS moonpost@'%%' IDENTIFIED BY '%s';\nGRANT ALL ON *.* TO moonpost@'%%';\n"
  lines[#lines + 1] = "init-file = " .. scratch.write(folder .. "/init.sql", user:format(PASSWORD))
  return { argv = { program, "--defaults-file=" .. assert(self:configure("my.cnf", lines)) } }
end

local function mysql(options)
  local server = Server.new(MySQL, task.current().loop, options)
  if not (server.prefix and host.files.kind(server.prefix .. "/bin/mysqld")) then
    setmetatable(server, MariaDB).prefix = nil
  end
  server.url = ("mysql://moonpost:%s@127.0.0.1:%d/mysql"):format(PASSWORD, server.port)
  return server
end

-- A way is a dialect, or "pgbouncer" for PostgreSQL behind that.
local databases =
  { DIALECTS = { "postgres", "mysql" }, WAYS = { "postgres", "pgbouncer", "mysql" }, PASSWORD = PASSWORD }

-- A started server of the current block's own. Options: `durable` commits, a `certificate` for its TLS, and more lines
-- of `config`.
function databases.server(dialect, options)
  options = options or {}
  options.folder, options.certificate = scratch.folder(), options.certificate or certificates().server
  local server = dialect == "postgres" and postgres(options) or mysql(options)
  scope.cleanup(function()
    server:kill()
  end)
  return assert(server:start())
end

-- The `url` and `port` of the server that a run shares. Other specs use it at the same time, so keep to your own names.
function databases.shared(dialect)
  local url = host.getenv(("MOONPOST_TEST_%s_URL"):format(dialect:upper()))
  if url then
    return { url = url, port = tonumber(url:match ":(%d+)/") }
  end
  return scope.once(dialect, function()
    return databases.server(dialect)
  end)
end

-- Starts a PgBouncer in transaction mode before a PostgreSQL server, and gives the URL that leads through it.
function databases.pooler(server)
  local folder, port = scratch.folder(), host.system.free_port()
  local lines = {
    "[databases]",
    "* = host=127.0.0.1 port=" .. server.port,
    "[pgbouncer]",
    "listen_addr = 127.0.0.1",
    "listen_port = " .. port,
    "unix_socket_dir =",
    "pool_mode = transaction",
    "server_login_retry = 1",
    "auth_type = scram-sha-256",
    "auth_file = " .. scratch.write(folder .. "/users", ('"moonpost" "%s"\n'):format(PASSWORD)),
  }
  local argv = { "/usr/sbin/pgbouncer", scratch.write(folder .. "/pgbouncer.ini", table.concat(lines, "\n") .. "\n") }
  if host.system.uid == 0 then
    must { "chown", "-R", "65534", folder }
    argv = { "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig=TERM", table.unpack(argv) }
  end
  Process.start(argv):await "process up"
  return (server.url:gsub(":" .. server.port, ":" .. port))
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

-- PgBouncer passes on no `search_path`, so the specs take turns in one database.
local function pooled()
  local database = databases.connect(scope.once("pgbouncer", function()
    local server, name = databases.shared "postgres", scratch.name "pooled"
    databases.connect(server.url):query("CREATE DATABASE " .. name)
    return (databases.pooler(server):gsub("postgres$", name))
  end))
  database:query "DROP SCHEMA public CASCADE"
  database:query "CREATE SCHEMA public"
  return database
end

-- A new, empty database with its `url`, on the given server or else on one that the run shares. On PostgreSQL it is a
-- schema, which is much quicker to make.
function databases.new(dialect, server)
  if dialect == "pgbouncer" then
    return pooled()
  end
  server = server or databases.shared(dialect)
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
