-- `moonpost schema`: prints the definition of the app's message tables, or creates them.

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
    :argument("database", "By default, the kind that MOONPOST_SQL_URL names.")
    :args("?")
    :choices(text.keys(target.DIALECTS))
  parser:option("--table", "A table's name, in place of the app's tables."):argname "NAME"
  parser:flag("--apply", "Create them in the database of MOONPOST_SQL_URL. A table that exists is left as it is.")
end

---@param app moonpost.AppSpec
---@return string[]
local function tables_of(app)
  local names = {}
  for _, spec in pairs(app.tables) do
    names[spec.table] = true
  end
  return next(names) and text.keys(names) or { schema.DEFAULT_TABLE }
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

---@param loop moonpost.Loop
---@param args table
function command.run(loop, args)
  -- An application in another language has no app.lua.
  if args.app == "app.lua" and (args.table or not loop.host.files.kind(args.app)) then
    args.app = { name = "schema" } --[[@as any]]
  end
  local worker = common.load(loop, args, { without_secrets = true })
  local url, dialect = worker:setting "SQL_URL", target.DIALECTS[args.database]
  if not (url or dialect or args.apply) then
    errors.raise("usage", "name the database (`moonpost schema postgres` or `mysql`), or set MOONPOST_SQL_URL")
  end
  local found = args.apply and client.target(loop.host, url) or not dialect and target.parse(url) or nil
  if found and dialect and dialect ~= found.dialect then
    errors.raise("usage", "MOONPOST_SQL_URL names %s, not %s", found.label, args.database)
  end
  dialect = found and found.dialect or dialect

  local names, statements = args.table and { args.table } or tables_of(worker.app), {}
  for _, name in ipairs(names) do
    for _, statement in ipairs(schema.statements(dialect, name)) do
      statements[#statements + 1] = statement
    end
  end
  if found and args.apply then
    apply(loop, found, statements)
  end
  if args.json then
    output.json { database = dialect, tables = names, statements = statements, applied = args.apply == true }
  elseif args.apply then
    output.line("ready for messages: %s", table.concat(names, ", "))
  else
    io.stdout:write(table.concat(statements, ";\n\n"), ";\n")
  end
end

return command
