-- The database of MOONPOST_SQL_URL, as a worker's service.

local Pool = require "moonpost.clients.sql.pool"
local errors = require "moonpost.errors"
local target = require "moonpost.clients.sql.target"

local PACKAGES = { postgres = "libpq-dev", mysql = "libmariadb-dev" }

local sql = {}

---Raises unless the URL is sound and the program has its driver.
---@param host moonpost.Host
---@param url string?
---@return moonpost.SqlTarget
function sql.target(host, url)
  local found = target.parse(url or host.sql.url)
  if not host.sql[found.dialect] then
    local message =
      "MOONPOST_SQL_URL names %s, but this program was built without that driver (install %s and build again)"
    errors.raise("missing", message, target.NAMES[found.dialect], PACKAGES[found.dialect])
  end
  return found
end

---@param worker moonpost.Worker
---@return moonpost.SqlPool
function sql.open(worker)
  return Pool.new(worker.loop, sql.target(worker.host, worker:setting "SQL_URL"))
end

---Runs a statement that commits by itself. Raises on failure.
---@param pool moonpost.SqlPool
---@param prepared moonpost.SqlStatement
---@param scope? moonpost.Scope Learns of a statement whose outcome is unknown.
---@return moonpost.SqlResult
function sql.run(pool, prepared, scope)
  local deadline = pool:deadline()
  local loan <close> = pool:lend()
  errors.check(loan:connect(deadline))
  -- Until the answer is in, the task may be abandoned with the outcome unknown.
  scope = scope or {} --[[@as any]]
  local was_uncertain, sent = scope.uncertain, not loan.connection.closed
  scope.uncertain = true
  local result, err = loan:run(prepared, deadline)
  if err and sent and err.code ~= "refused" then
    err.uncertain = true
  else
    scope.uncertain = was_uncertain
  end
  if result and result.in_transaction then
    errors.raise("invalid", "sql: this statement left a transaction open, so it was rolled back (use sql.transaction)")
  end
  return errors.check(result, err)
end

return sql
