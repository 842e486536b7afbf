-- The private PostgreSQL of `moonpost dev`: which of an app's databases it stands in for, and their tables.

local Child = require "moonpost.async.child"
local Pool = require "moonpost.clients.sql.pool"
local Postgres = require "moonpost.cli.servers.postgres"
local client = require "moonpost.clients.sql"
local schema = require "moonpost.message.table_schema"
local target = require "moonpost.clients.sql.target"

local database = {}

---An app need not declare that it uses SQL, so its files are looked at too.
---@param worker moonpost.Worker
---@return boolean
local function uses_default(worker)
  local app = worker.app
  local uses = app.inbox.declared and not app.inbox.database
  for _, spec in pairs(app.tables) do
    uses = uses or not spec.database
  end
  for path in pairs(worker.generation.files) do
    local source = Child.output(path):gsub("%-%-[^\n]*", "")
    uses = uses or source:find "%.sql%f[^%w_]" ~= nil or source:find ":transaction%f[^%w_]" ~= nil
  end
  return uses
end

---@param worker moonpost.Worker
---@return (string|false)[] databases Those that it uses and no variable names; false is the default one.
function database.needed(worker)
  local needed = {}
  for _, name in ipairs(worker.host.sql.postgres and { false, table.unpack(worker.app.databases) } or {}) do
    if (name or uses_default(worker)) and not worker:setting(target.setting(name or nil)) then
      needed[#needed + 1] = name
    end
  end
  return needed
end

---@param url string The server's.
---@param name string|false
---@return string
local function url_of(url, name)
  return name and url:match "^(.*/)" .. name or url
end

---@param worker moonpost.Worker
---@param folder string
---@param databases (string|false)[]
---@param settings table<string, string> Gets their URLs.
---@return moonpost.PostgresServer server Not started yet.
function database.server(worker, folder, databases, settings)
  local server = Postgres.new(worker.loop, { folder = Postgres.place(worker.host, folder .. "/postgres") })
  for _, name in ipairs(databases) do
    settings[target.setting(name or nil)] = url_of(server.url, name)
  end
  return server
end

---Makes what is missing of the databases, and of the inbox and message tables in them. Raises on failure.
---@param worker moonpost.Worker
---@param url string The server's.
---@param databases (string|false)[]
function database.furnish(worker, url, databases)
  local app = worker.app
  local admin <close> = Pool.new(worker.loop, client.target(worker.host, url))
  for _, name in ipairs(databases) do
    if name and client.run(admin, admin:statement("SELECT 1 FROM pg_database WHERE datname = ?", name)).count == 0 then
      client.run(admin, admin:statement(('CREATE DATABASE "%s"'):format(name)))
    end
    local pool <close> = Pool.new(worker.loop, client.target(worker.host, url_of(url, name)))
    local function make(table_name, inbox)
      for _, written in ipairs(schema.statements("postgres", table_name, inbox)) do
        client.run(pool, pool:statement(written))
      end
    end
    make(app.inbox.table, true)
    for _, spec in pairs(app.tables) do
      if spec.database == (name or nil) then
        make(spec.table)
      end
    end
  end
end

return database
