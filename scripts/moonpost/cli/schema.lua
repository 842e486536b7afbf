-- `moonpost schema`: prints the definition of the app's message tables or of its inbox, or creates them.

local Pool = require "moonpost.clients.sql.pool"
local client = require "moonpost.clients.sql"
local common = require "moonpost.cli.common"
local errors = require "moonpost.errors"
local output = require "moonpost.cli.output"
local schema = require "moonpost.message.table_schema"
local target = require "moonpost.clients.sql.target"
local text = require "moonpost.text"

local command = {}

---@param parser any
function command.define(parser)
  common.define(parser)
  parser
    :argument("kind", "By default, the kind of database that the URL names.")
    :args("?")
    :choices(text.keys(target.DIALECTS))
  parser:flag("--inbox", "The inbox of msg:transaction, in place of the message tables.")
  parser:option("--table", "A table's name, in place of the app's tables."):argname "NAME"
  parser:option("--database", "One of the app's `databases`, in place of those that its tables name."):argname "NAME"
  parser:flag(
    "--apply",
    "Create them, in the database of MOONPOST_SQL_URL by default. One that exists is left as it is."
  )
end

---@param app moonpost.AppSpec
---@param args table
---@return table<string, table<string, true>> tables By database; the default one's name is empty.
local function tables_of(app, args)
  if args.inbox or args.table then
    return { [args.database or args.inbox and app.inbox.database or ""] = { [args.table or app.inbox.table] = true } }
  end
  local found = {}
  for _, spec in pairs(app.tables) do
    local database = spec.database or ""
    if database == (args.database or database) then
      found[database] = found[database] or {}
      found[database][spec.table] = true
    end
  end
  return next(found) and found or { [args.database or ""] = { [schema.DEFAULT_TABLE] = true } }
end

---@param loop moonpost.Loop
---@param found moonpost.SqlTarget
---@param statements string[]
local function apply(loop, found, statements)
  local pool <close> = Pool.new(loop, found)
  for _, statement in ipairs(statements) do
    client.run(pool, pool:statement(statement))
  end
end

---Defines some tables of one database, and with `--apply` creates them.
---@param worker moonpost.Worker
---@param args table
---@param database? string
---@param names string[]
---@return string[] statements
---@return moonpost.SqlDialect
local function define(worker, args, database, names)
  local setting = target.setting(database)
  local url, dialect = worker:setting(setting), target.DIALECTS[args.kind]
  if not (url or dialect or args.apply) then
    errors.raise("usage", "name the database (`moonpost schema postgres` or `mysql`), or set MOONPOST_%s", setting)
  end
  local found = args.apply and client.target(worker.host, url, database) or not dialect and target.parse(url, database)
  if found and dialect and dialect ~= found.dialect then
    errors.raise("usage", "%s names %s, not %s", found.variable, found.label, args.kind)
  end
  dialect = found and found.dialect or dialect
  local statements = {}
  for _, name in ipairs(names) do
    for _, statement in ipairs(schema.statements(dialect, name, args.inbox)) do
      statements[#statements + 1] = statement
    end
  end
  if found and args.apply then
    apply(worker.loop, found, statements)
  end
  return statements, dialect
end

---@param loop moonpost.Loop
---@param args table
function command.run(loop, args)
  -- An application in another language has no app.lua.
  if args.app == "app.lua" and (args.table or not loop.host.files.kind(args.app)) then
    args.app = { name = "schema", databases = args.database } --[[@as any]]
  end
  local worker = common.load(loop, args, { without_secrets = true })
  client.named(worker.app, args.database)
  local by_database, all = tables_of(worker.app, args), { tables = {}, statements = {}, applied = args.apply == true }
  for _, database in ipairs(text.keys(by_database)) do
    local names = text.keys(by_database[database])
    local statements, dialect = define(worker, args, database ~= "" and database or nil, names)
    all.database = all.database or dialect
    table.move(names, 1, #names, #all.tables + 1, all.tables)
    table.move(statements, 1, #statements, #all.statements + 1, all.statements)
    if not (args.json or args.apply) then
      local heading = database ~= "" and ("-- In the database %s:\n"):format(database) or ""
      io.stdout:write(heading, table.concat(statements, ";\n\n"), ";\n")
    end
  end
  if args.json then
    output.json(all)
  elseif args.apply then
    output.line("ready for %s: %s", args.inbox and "msg:transaction" or "messages", table.concat(all.tables, ", "))
  end
end

return command
