-- `t.sql` over a real database: an empty schema for each of the app's databases, which ends with the spec.

local Bridge = require "moonpost.testing.sql.bridge"
local Pool = require "moonpost.clients.sql.pool"
local Table = require "moonpost.testing.sql.table"
local client = require "moonpost.clients.sql"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local server = require "moonpost.testing.sql.server"
local statement = require "moonpost.clients.sql.statement"
local table_schema = require "moonpost.message.table_schema"
local target = require "moonpost.clients.sql.target"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

-- What the default database is called in its stand-in URL. No name in `databases` can be this.
local DEFAULT = "_default"
local LATER = { postgres = "now() + make_interval(secs => ?)", mysql = "now(6) + INTERVAL round(? * 1e6) MICROSECOND" }

---@class moonpost.testing.RealOptions
---@field url? string The server. MOONPOST_TEST_SQL_URL by default, or else a private PostgreSQL.
---@field schema? string A file of statements that make the app's tables.
---@field schemas? table<string, string> The same for each of the app's `databases`.

---A spec's own way into one database. Each statement commits at once.
---@class moonpost.testing.Database
---@field package pool moonpost.SqlPool
---@field package bridge moonpost.testing.Bridge
---@field package schema string
local Database = {}
Database.__index = Database

---@class moonpost.testing.RealSql: moonpost.testing.Database
---@field package world moonpost.testing.World
---@field package url string
---@field package options moonpost.testing.RealOptions
---@field package admin moonpost.SqlPool
---@field package databases table<string, moonpost.testing.Database>
---@field package prepared table<string, true> By app.
---@field package preparing? boolean
local Real = setmetatable({}, Database)
Real.__index = Real

---@package
---@param ... any
---@return moonpost.SqlResult
function Database:run(...)
  if task.waitable().loop ~= self.pool.loop then
    errors.raise("invalid", "t.sql runs statements only in the spec itself (in a handler or t:run, use moonpost.sql)")
  end
  local result = client.run(self.pool, self.pool:statement(...))
  self.bridge:notify()
  return result
end

---@param ... any A statement and its values.
---@return moonpost.SqlRow[]
function Database:query(...)
  return self:run(...).rows
end

---@param ... any
---@return moonpost.SqlRow?
function Database:one(...)
  return self:run(...).rows[1]
end

---@param ... any
---@return integer count
function Database:execute(...)
  return self:run(...).count
end

---@package
---@param name? string
---@return string
function Database:table(name)
  return table_schema.names(self.pool.target.dialect, name or table_schema.DEFAULT_TABLE).table
end

---Commits a row to a message table, as another application would.
---@param row moonpost.testing.NewRow
---@param table_name? string "moonpost_messages" by default.
---@return string id
function Database:insert(row, table_name)
  local fault, world = Table.check(row), self.bridge.world
  if fault then
    errors.raise("invalid", "%s", fault)
  end
  local id = Table.stored(row.id) or ("row-" .. native.hex(world.random:bytes(8)))
  local written = "INSERT INTO %s (route, body, id, headers, due_at%s) VALUES (?, ?, ?, ?, %s%s)"
  local dialect, key = self.pool.target.dialect, Table.stored(row.key)
  local column = key and (dialect == "mysql" and ", `key`" or ", key") or "" -- The spec's own table may lack it.
  written = written:format(self:table(table_name), column, LATER[dialect], key and ", ?" or "")
  local seconds = row.due_at and row.due_at - world.epoch or 0
  self:run(written, row.route, Table.stored(row.body), id, Table.stored(row.headers), seconds, table.unpack { key })
  return id
end

---@param table_name? string
---@return moonpost.SqlRow[] rows Of a message table, oldest first.
function Database:rows(table_name)
  return self:query(("SELECT * FROM %s ORDER BY seq"):format(self:table(table_name)))
end

---@package
---@param path string
function Database:load(path)
  local file <close>, reason = io.open(path, "rb")
  local source = file and file:read "a"
    or errors.raise("invalid", "testing.start: sql: %s", reason or path .. " is a folder")
  for _, written in ipairs(statement.split(self.pool.target.dialect, source)) do
    ---@type boolean, any
    local ok, err = pcall(self.run, self, written)
    if not ok then
      errors.raise("invalid", "%s: %s, in %s", path, err, text.quote(written:match "^%s*(.*)"))
    end
  end
end

---@package
---@param name string
---@return moonpost.testing.Database
function Real:create(name)
  local admin = self.admin
  local found, own = client.target(admin.loop.host, self.url), "moonpost_spec_" .. native.hex(admin.loop.host.random(8))
  client.run(admin, admin:statement("CREATE SCHEMA " .. own))
  if found.dialect == "postgres" then
    found.settings.options = ("%s -csearch_path=%s"):format(found.settings.options or "", own)
  else
    found.settings.dbname = own
  end
  local database = setmetatable({ pool = Pool.new(admin.loop, found), bridge = self.bridge, schema = own }, Database)
  self.databases[name] = database
  local path = name == DEFAULT and self.options.schema or (self.options.schemas or {})[name]
  if path then
    database:load(path)
  end
  return database
end

---@param world moonpost.testing.World
---@param options moonpost.testing.RealOptions
---@return moonpost.testing.RealSql
function Real.new(world, options)
  local loop = task.waitable().loop
  local url = options.url or server.url(loop.host)
  local admin = Pool.new(loop, client.target(loop.host, url))
  local self = { world = world, url = url, options = options, admin = admin, databases = {}, prepared = {} }
  self.bridge = Bridge.new(world, loop, admin.target.dialect, function(written)
    return client.run(admin, admin:statement(written)).rows
  end)
  function world.outside()
    return self.bridge:await()
  end
  return setmetatable(self, Real) --[[@as any]]
end

---@package
---@param app moonpost.AppSpec
function Real:make_tables(app)
  for _, name in ipairs { DEFAULT, table.unpack(app.databases) } do
    local database = self.databases[name] or self:create(name)
    local function make(table_name, inbox)
      for _, written in ipairs(table_schema.statements(self.admin.target.dialect, table_name, inbox)) do
        database:run(written)
      end
    end
    make(app.inbox.table, true)
    for _, spec in pairs(app.tables) do
      if (spec.database or DEFAULT) == name then
        make(spec.table)
      end
    end
  end
  self.pool = self.databases[DEFAULT].pool
end

---Makes an app's schemas, with its inbox and message tables. It is called in a simulated worker, and waits.
---@param app moonpost.AppSpec
---@param env table<string, string> Gets the URLs.
function Real:prepare(app, env)
  local found, waiter = self.admin.target, {}
  for _, name in ipairs { DEFAULT, table.unpack(app.databases) } do
    local url = ("%s://sql.test/%s?pool=%d&timeout=%.3fs"):format(found.dialect, name, found.pool, found.timeout)
    env["MOONPOST_" .. target.setting(name ~= DEFAULT and name or nil)] = url
  end
  self.bridge:chore(function()
    while self.preparing do
      task.sleep(0.005)
    end
    if not self.prepared[app.name] then
      self.preparing, self.prepared[app.name] = true, true
      local ok, err = pcall(self.make_tables, self, app)
      self.preparing = false
      errors.check(ok or nil, err)
    end
  end, function(ok, err)
    task.wake(waiter, ok or nil, err)
  end)
  errors.check(task.wait(waiter))
end

---@param name string One of the app's `databases`.
---@return moonpost.testing.Database
function Real:database(name)
  return self.databases[name] or errors.raise("invalid", "the app has no database %s", text.quote(name))
end

function Real.stub()
  errors.raise("invalid", "this spec has a real database, so it takes no stubs (leave out `sql` in testing.start)")
end

---The next statement that holds this text runs, and then its connection breaks before the answer.
---@param piece string In any case.
function Real:lose_answer(piece)
  table.insert(self.bridge.losses, piece:lower())
end

---@return string[]
function Real.unstubbed()
  return {}
end

---Ends the workers' connections, and refuses their new ones. The spec's own go on.
function Real:down()
  self.bridge.away = true
  self.bridge:cut "the server went down"
end

function Real:up()
  self.bridge.away = false
  self.world:touch()
end

---@param machine moonpost.testing.Machine
---@return moonpost.SqlBinding
function Real:binding(machine)
  local driver = {}
  function driver.connect(id, settings)
    return self.bridge:connect(machine, id, self:database(settings.dbname).pool.target)
  end
  return { [self.admin.target.dialect] = driver }
end

---Drops the schemas.
function Real:close()
  local admin <close> = self.admin
  self.bridge:cut "the spec has ended"
  for _, database in pairs(self.databases) do
    database.pool:close()
    local cascade = admin.target.dialect == "postgres" and " CASCADE" or ""
    client.run(admin, admin:statement("DROP SCHEMA " .. database.schema .. cascade))
  end
  self.databases = {}
end

Real.__close = Real.close

return Real
