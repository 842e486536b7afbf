-- Checks the app's databases, with their message tables and inboxes, and its mail server.

local Inbox = require "moonpost.message.inbox"
local Store = require "moonpost.roles.scanner.tables.store"
local client = require "moonpost.clients.sql"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local target = require "moonpost.clients.sql.target"
local text = require "moonpost.text"

local ASK_SECONDS, OVERDUE_SECONDS = 5, 60
local ABOUT = {
  postgres = "SELECT current_setting('server_version') AS version, current_setting('transaction_read_only') = 'on' "
    .. "AS read_only, 'off' IN (current_setting('fsync'), current_setting('synchronous_commit')) AS forgets",
  mysql = "SELECT version() AS version, @@global.read_only <> 0 AS read_only, "
    .. "@@innodb_flush_log_at_trx_commit <> 1 AS forgets",
}
local DURABLE =
  { postgres = "turn `fsync` and `synchronous_commit` on", mysql = "set `innodb_flush_log_at_trx_commit = 1`" }

local outside = {}

---Calls `fn`, and makes a failure of what it raises.
---@param findings moonpost.Findings
---@param check string
---@param advice string
---@param fn fun()
---@return boolean ok
local function try(findings, check, advice, fn)
  ---@type boolean, any
  local ok, err = pcall(fn)
  if not ok then
    if not errors.is(err) then
      error(err, 0)
    end
    findings:add("fail", check, err.message, advice)
  end
  return ok
end

---@param pool moonpost.SqlPool
---@param findings moonpost.Findings
local function examine_server(pool, findings)
  local found = pool.target
  local about = client.run(pool, pool:statement(ABOUT[found.dialect])).rows[1]
  findings:add("ok", "sql", found.label .. " takes our login")
  if found.dialect == "postgres" then
    findings:version("PostgreSQL", about.version, 14, 0)
  elseif about.version:find "MariaDB" then
    findings:version("MariaDB", about.version, 10, 6)
  else
    findings:version("MySQL", about.version, 8, 0)
  end
  if about.read_only == true or about.read_only == 1 then
    findings:add(
      "warn",
      "sql",
      found.label .. " is read-only",
      "name the primary, or every host, in " .. found.variable
    )
  end
  if about.forgets == true or about.forgets == 1 then
    findings:add("warn", "sql", found.label .. " can lose its last commits in a crash", DURABLE[found.dialect])
  end
end

---@param loop moonpost.Loop
---@param found moonpost.SqlTarget
---@param name string
---@param findings moonpost.Findings
local function examine_table(loop, found, name, findings)
  local store <close> = Store.new(loop, found, name)
  ---@type boolean, any
  local ok, due = pcall(store.rehearse, store)
  if not ok then
    local advice = due.kind == "missing_table" and "create it with `moonpost schema --apply`"
      or "let this user read, update and delete its rows, and compare it with `moonpost schema`"
    findings:add("fail", "tables", ("message table %s: %s"):format(name, due.message), advice)
  elseif due and due < -OVERDUE_SECONDS then
    local message = ("a row of message table %s has been due for %s"):format(name, duration.format(-due // 1))
    findings:add("warn", "tables", message, "check that a scanner runs, and that RabbitMQ takes publishes")
  else
    findings:add("ok", "tables", ("message table %s can be scanned"):format(name))
  end
end

---@param app moonpost.AppSpec
---@param pool moonpost.SqlPool
---@param database? string
---@param findings moonpost.Findings
local function examine_inbox(app, pool, database, findings)
  local inbox = Inbox.new(pool, app.name, app.inbox.table)
  if inbox:exists() then
    findings:add("ok", "inbox", ("%s has the inbox %s"):format(pool.target.label, inbox.name))
  else
    local required = app.inbox.declared and app.inbox.database == database
    findings:add(required and "fail" or "note", "inbox", inbox:absence(database))
  end
end

---@param worker moonpost.Worker
---@param database? string
---@param findings moonpost.Findings
local function examine_database(worker, database, findings)
  local app, url, tables = worker.app, worker:setting(target.setting(database)), {}
  for _, spec in pairs(app.tables) do
    tables[spec.table] = tables[spec.table] or spec.database == database or nil
  end
  if not (url or database or next(tables) or (app.inbox.declared and not app.inbox.database)) then
    return
  end
  local function hurried(found)
    found.timeout = math.min(found.timeout, ASK_SECONDS)
    return found
  end
  try(findings, "sql", "start the database, or correct MOONPOST_" .. target.setting(database), function()
    local pool = worker:service("sql", database)
    hurried(pool.target)
    examine_server(pool, findings)
    for _, name in ipairs(text.keys(tables)) do
      examine_table(worker.loop, hurried(client.target(worker.host, url, database)), name, findings)
    end
    if next(app.consumers) then
      examine_inbox(app, pool, database, findings)
    end
  end)
end

---@param worker moonpost.Worker
---@param findings moonpost.Findings
function outside.examine(worker, findings)
  examine_database(worker, nil, findings)
  for _, name in ipairs(worker.app.databases) do
    examine_database(worker, name, findings)
  end
  if worker:setting "SMTP_URL" then
    try(findings, "smtp", "start the mail server, or correct MOONPOST_SMTP_URL", function()
      errors.check(nil, worker:service("mail"):try(ASK_SECONDS))
      findings:add("ok", "smtp", "the SMTP server takes our connection and any login")
    end)
  end
end

return outside
