-- `moonpost.sql`: statements and transactions, on the database of MOONPOST_SQL_URL or on one that the app names.

local Transaction = require "moonpost.clients.sql.transaction"
local client = require "moonpost.clients.sql"
local errors = require "moonpost.errors"
local guard = require "moonpost.app.guard"
local handle = require "moonpost.clients.sql.handle"
local native = require "moonpost.native"
local running = require "moonpost.api.running"
local statement = require "moonpost.clients.sql.statement"
local text = require "moonpost.text"

---@param level moonpost.SqlTransaction|moonpost.SqlSavepoint
---@param ... any
---@return any ...
local function commit(level, ...)
  level:commit()
  return ...
end

---@param name? string
---@return moonpost.Database
local function database_of(name)
  ---@class moonpost.Database
  local database = {}

  ---@param scope moonpost.Scope
  ---@return moonpost.SqlPool
  local function pool_of(scope)
    local app = scope.generation.app
    return scope.worker:service("sql", app and client.named(app, name) or name)
  end

  ---@param ... any
  ---@return moonpost.SqlResult
  local function run(...)
    local scope = running "moonpost.sql"
    local pool = pool_of(scope)
    local prepared, open = pool:statement(...), Transaction.current(pool, scope)
    return open and open:run(prepared) or client.run(pool, prepared, scope)
  end

  ---@param written string With `?` or `$1` for each value.
  ---@param ... any
  ---@return moonpost.SqlRow[] rows
  function database.query(written, ...)
    return run(written, ...).rows
  end

  ---@param written string
  ---@param ... any
  ---@return moonpost.SqlRow? row The first, or nil if there is none.
  function database.one(written, ...)
    return run(written, ...).rows[1]
  end

  ---@param written string
  ---@param ... any
  ---@return integer count The rows that it matched.
  ---@return integer? insert_id On MySQL, the AUTO_INCREMENT value of the first new row.
  function database.execute(written, ...)
    return handle.counts(run(written, ...))
  end

  ---Commits when `fn` returns. If it raises, or returns `false` or `nil, err`, this rolls back and raises.
  ---Inside another transaction on the same database it is a savepoint.
  ---@param fn fun(tx: moonpost.Tx): ...
  ---@return any ... What `fn` returned.
  function database.transaction(fn)
    if type(fn) ~= "function" then
      errors.raise("invalid", "sql.transaction takes a function, not %s", text.quote(fn))
    end
    local scope = running "moonpost.sql"
    local pool = pool_of(scope)
    local outer = Transaction.current(pool, scope)
    if outer then
      local savepoint <close> = outer:savepoint()
      return commit(savepoint, handle.check(fn(handle.new(outer))))
    end
    local open <close> = Transaction.new(pool, scope)
    open:begin()
    open:enter()
    return commit(open, handle.check(fn(handle.new(open))))
  end

  ---@return moonpost.SqlDialect
  function database.dialect()
    return pool_of(guard.scope()).target.dialect
  end

  return database
end

---@class moonpost.Sql: moonpost.Database
local sql = database_of(nil)

---Stands for NULL where nil cannot, as in a list.
sql.null = native.json.null

---The same calls on another database. It connects on first use, so this may be called while app.lua loads.
---@param name string One of the app's `databases`.
---@return moonpost.Database
function sql.database(name)
  if type(name) ~= "string" or not name:find "^%l[%l%d_]*$" then
    errors.raise("invalid", "sql.database takes a name from `databases` in app.lua, not %s", text.quote(name))
  end
  return database_of(name)
end

---Marks a value as bytes, for a `bytea` or `BLOB` column.
---@param bytes string
---@return table
function sql.binary(bytes)
  if type(bytes) ~= "string" then
    errors.raise("invalid", "sql.binary takes a string, not %s", text.quote(bytes))
  end
  return statement.binary(bytes)
end

return sql
