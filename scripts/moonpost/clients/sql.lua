-- The app's databases, each as a service of the worker.

local Link = require "moonpost.clients.link"
local Pool = require "moonpost.clients.sql.pool"
local errors = require "moonpost.errors"
local target = require "moonpost.clients.sql.target"
local text = require "moonpost.text"

local PACKAGES = { postgres = "libpq-dev", mysql = "libmariadb-dev" }

local sql = {}

---Raises unless the URL is sound and the program has its driver.
---@param host moonpost.Host
---@param url string?
---@param database? string The name of one of the app's `databases`; absent for the default one.
---@return moonpost.SqlTarget
function sql.target(host, url, database)
  local found = target.parse(url or host.sql.url and host.sql.url(database), database)
  if not host.sql[found.dialect] then
    local message = "%s names %s, but this program was built without that driver (install %s and build again)"
    errors.raise("missing", message, found.variable, target.NAMES[found.dialect], PACKAGES[found.dialect])
  end
  return found
end

---Raises unless the app has a database of this name.
---@param app moonpost.AppSpec
---@param database any
---@return string? database
function sql.named(app, database)
  local known = {}
  for _, name in ipairs(database ~= nil and app.databases or {}) do
    known[name] = true
  end
  if database ~= nil and not known[database] then
    local advice = next(known) and text.suggest(database, known) or "list it under `databases` in app.lua"
    errors.raise("invalid", "unknown database %s (%s)", text.quote(database), advice)
  end
  return database
end

---@param worker moonpost.Worker
---@param database? string
---@return moonpost.SqlPool
function sql.open(worker, database)
  local pool = Pool.new(worker.loop, sql.target(worker.host, worker:setting(target.setting(database)), database))
  pool.link = worker.log and Link.new(worker.loop, worker.log, database and "sql " .. database or "sql")
  return pool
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
