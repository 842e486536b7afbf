-- `moonpost.sql`: statements and transactions on the database of MOONPOST_SQL_URL.

local Transaction = require "moonpost.clients.sql.transaction"
local client = require "moonpost.clients.sql"
local errors = require "moonpost.errors"
local guard = require "moonpost.app.guard"
local native = require "moonpost.native"
local running = require "moonpost.api.running"
local statement = require "moonpost.clients.sql.statement"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

---What a transaction's function is given. `tx.query(...)` and `tx:query(...)` are the same.
---@class moonpost.Tx
---@field query fun(...: any): moonpost.SqlRow[]
---@field one fun(...: any): moonpost.SqlRow?
---@field execute fun(...: any): integer, integer?

---@class moonpost.Sql
local sql = {}

---Stands for NULL where nil cannot, as in a list.
sql.null = native.json.null

---The transaction that each task is in. Tasks are reused, so an entry counts only while its scope is running.
---@type table<moonpost.Task, moonpost.SqlTransaction>
local transactions = setmetatable({}, { __mode = "kv" })

---@return moonpost.SqlPool
---@return moonpost.Scope
---@return moonpost.SqlTransaction?
local function context()
  local scope, worker = running "moonpost.sql"
  local open = transactions[scope.task]
  return worker:service "sql", scope, open and not open.ended and open.scope.task == scope.task and open or nil
end

---@param ... any
---@return moonpost.SqlResult
local function run(...)
  local pool, scope, open = context()
  local prepared = pool:statement(...)
  return open and open:run(prepared) or client.run(pool, prepared, scope)
end

---@param result moonpost.SqlResult
---@return integer
---@return integer?
local function counts(result)
  if result.insert_id then
    return result.count, result.insert_id
  end
  return result.count
end

---@param written string With `?` or `$1` for each value.
---@param ... any
---@return moonpost.SqlRow[] rows
function sql.query(written, ...)
  return run(written, ...).rows
end

---@param written string
---@param ... any
---@return moonpost.SqlRow? row The first, or nil if there is none.
function sql.one(written, ...)
  return run(written, ...).rows[1]
end

---@param written string
---@param ... any
---@return integer count The rows that it matched.
---@return integer? insert_id On MySQL, the AUTO_INCREMENT value of the first new row.
function sql.execute(written, ...)
  return counts(run(written, ...))
end

---@param open moonpost.SqlTransaction
---@return moonpost.Tx
local function handle(open)
  local tx = {}
  local function within(first, ...)
    if first == tx then
      return within(...)
    end
    task.waitable()
    return open:run(open.pool:statement(first, ...))
  end
  function tx.query(...)
    return within(...).rows
  end
  function tx.one(...)
    return within(...).rows[1]
  end
  function tx.execute(...)
    return counts(within(...))
  end
  return tx
end

---@param level moonpost.SqlTransaction|moonpost.SqlSavepoint
---@param ... any What the function returned.
---@return any ...
local function conclude(level, ...)
  local first, second = ...
  if not first and second ~= nil then
    error(second, 0)
  elseif first == false then
    errors.raise("rolled_back", "sql: the transaction's function returned false, so it was rolled back")
  end
  level:commit()
  return ...
end

---Commits when `fn` returns. If it raises, or returns `false` or `nil, err`, this rolls back and raises.
---Inside another transaction it is a savepoint.
---@param fn fun(tx: moonpost.Tx): ...
---@return any ... What `fn` returned.
function sql.transaction(fn)
  if type(fn) ~= "function" then
    errors.raise("invalid", "sql.transaction takes a function, not %s", text.quote(fn))
  end
  local pool, scope, outer = context()
  if outer then
    local savepoint <close> = outer:savepoint()
    return conclude(savepoint, fn(handle(outer)))
  end
  local open <close> = Transaction.new(pool, scope)
  open:begin()
  transactions[task.waitable()] = open
  return conclude(open, fn(handle(open)))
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

---@return moonpost.SqlDialect
function sql.dialect()
  return guard.scope().worker:service("sql").target.dialect
end

return sql
