-- The `tx` that a transaction's function is given, and what that function's results mean.

local errors = require "moonpost.errors"
local task = require "moonpost.async.task"

---`tx.query(...)` and `tx:query(...)` are the same.
---@class moonpost.Tx
---@field query fun(...: any): moonpost.SqlRow[]
---@field one fun(...: any): moonpost.SqlRow?
---@field execute fun(...: any): integer, integer?

local handle = {}

---@param result moonpost.SqlResult
---@return integer count
---@return integer? insert_id
function handle.counts(result)
  if result.insert_id then
    return result.count, result.insert_id
  end
  return result.count
end

---@param open moonpost.SqlTransaction
---@return moonpost.Tx
function handle.new(open)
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
    return handle.counts(within(...))
  end
  return tx
end

---Raises if a transaction's function has returned a failure.
---@param ... any What it returned.
---@return any ... The same.
function handle.check(...)
  local first, second = ...
  if not first and second ~= nil then
    error(second, 0)
  elseif first == false then
    errors.raise("rolled_back", "sql: the transaction's function returned false, so it was rolled back")
  end
  return ...
end

return handle
