-- `t.sql`: stubs and in-memory message tables in place of the SQL binding, so that the real client runs over them.

local Inbox = require "moonpost.testing.sql.inbox"
local Session = require "moonpost.testing.sql.session"
local Table = require "moonpost.testing.sql.table"
local errors = require "moonpost.errors"
local list = require "moonpost.testing.list"
local replies = require "moonpost.testing.replies"
local schema = require "moonpost.message.table_schema"
local text = require "moonpost.text"

local REPLY = {
  rows = "table",
  count = "number",
  insert_id = "number",
  error = "string",
  sqlstate = "string",
  errno = "number",
  delay = "any",
  fail = "string",
}

---A list of rows also serves as a reply.
---@class moonpost.testing.SqlReply
---@field rows? moonpost.SqlRow[]
---@field count? integer The number of `rows` by default, and 1 without them.
---@field insert_id? integer
---@field error? string The server refuses the statement.
---@field sqlstate? string
---@field errno? integer MySQL's number for the error.
---@field delay? string Virtual time until the reply or the failure.
---@field fail? "refuse"|"reset"|"stall" The connection ends before the statement ran, or after it; or it goes silent.

---@class moonpost.testing.SqlQuery
---@field text string As the app wrote it.
---@field values table
---@field status "committed"|"open"|"rolled back"|"failed"
---@field time number Virtual Unix seconds.

---@alias moonpost.testing.SqlAnswer moonpost.testing.SqlReply|moonpost.SqlRow[]|fun(query: moonpost.testing.SqlQuery): table

---@class moonpost.testing.Sql
---@field queries moonpost.testing.SqlQuery[] The app's statements, oldest first, without BEGIN, COMMIT and the like.
---@field private world moonpost.testing.World
---@field private stubs { pattern: string, replies: moonpost.testing.SqlAnswer[] }[] Newest first.
---@field private tables table<string, moonpost.testing.Table>
---@field private inboxes table<string, moonpost.testing.Inbox> By database.
---@field private sessions moonpost.testing.SqlSession[]
---@field private missing string[]
---@field private away? boolean
local Sql = {}
Sql.__index = Sql

---@param world moonpost.testing.World
---@return moonpost.testing.Sql
function Sql.new(world)
  local self = setmetatable({ world = world, queries = {}, stubs = {}, sessions = {}, missing = {} }, Sql)
  self.tables, self.inboxes = { [schema.DEFAULT_TABLE] = Table.new(world) }, {}
  return self
end

---@param statement string
---@return string
local function plain(statement)
  return (statement:lower():gsub("%s+", " "):gsub("^ ", ""):gsub(" $", ""))
end

---@param reply any
---@return moonpost.testing.SqlReply
local function checked(reply)
  reply = type(reply) == "table" and (reply[1] or not next(reply)) and { rows = reply } or reply
  replies.check(reply, REPLY)
  return reply
end

---Answers matching statements with each reply in turn; the last one repeats. The newest stub that matches is used.
---@param pattern string A piece of the statement, in any case and spacing. A "*" matches any text.
---@param ... moonpost.testing.SqlAnswer By default no rows, and a count of 1.
function Sql:stub(pattern, ...)
  if type(pattern) ~= "string" then
    errors.raise("invalid", 'a stub needs a piece of a statement (try t.sql:stub("FROM orders", { { id = 1 } }))')
  end
  local answers = { ... or { count = 1 }, select(2, ...) }
  for index, answer in ipairs(answers) do
    answers[index] = type(answer) == "function" and answer or checked(answer)
  end
  pattern = plain(pattern):gsub("%p", function(mark)
    return mark == "*" and ".*" or "%" .. mark
  end)
  table.insert(self.stubs, 1, { pattern = pattern, replies = answers })
end

---@return string[] descriptions Of the statements that no stub matched.
function Sql:unstubbed()
  return self.missing
end

---@private
---@param name? string
---@return moonpost.testing.Table
function Sql:table(name)
  name = name and name:lower() or schema.DEFAULT_TABLE
  return self.tables[name]
    or errors.raise("invalid", "no message table %s (%s)", text.quote(name), text.suggest(name, self.tables))
end

---Commits a row to a message table, as another application would.
---@param row moonpost.testing.NewRow
---@param table_name? string "moonpost_messages" by default.
---@return string id
function Sql:insert(row, table_name)
  return self:table(table_name):insert(row)
end

---@param table_name? string
---@return moonpost.testing.TableRow[] rows Of a message table, oldest first.
function Sql:rows(table_name)
  return self:table(table_name).rows
end

---Ends every connection, and refuses new ones.
function Sql:down()
  self.away = true
  for _, session in ipairs(self.sessions) do
    session:lose "the server went down"
  end
  self.world:touch()
end

function Sql:up()
  self.away = false
  self.world:touch()
end

---@private
---@param query moonpost.testing.SqlQuery
---@param only? string The one pattern that counts.
---@return moonpost.testing.SqlReply?
function Sql:stubbed(query, only)
  local statement = plain(query.text)
  for _, stub in ipairs(self.stubs) do
    if (not only or stub.pattern == only) and statement:find(stub.pattern) then
      local reply = replies.take(stub.replies)
      return type(reply) == "function" and checked(reply(query) or { count = 1 }) or reply --[[@as any]]
    end
  end
  return nil
end

---@private
---@param session moonpost.testing.SqlSession
---@param reply moonpost.testing.SqlReply
function Sql:deliver(session, reply)
  session.cancel = replies.deliver(self.world, reply, function()
    if reply.fail then
      session:lose(replies.FAILURES[reply.fail])
    elseif reply.error then
      session:tell("error", reply.error, reply.sqlstate or "HY000", reply.errno)
    else
      -- The app may change the rows that it gets, and a reply can be used again.
      local rows = {}
      for index, row in ipairs(reply.rows or {}) do
        rows[index] = {}
        for name, value in pairs(row) do
          rows[index][name] = value
        end
      end
      session:answer(rows, reply.count or (reply.rows and #rows or 1), reply.insert_id)
    end
  end)
end

---An INSERT into a message table needs no stub.
---@private
---@param statement string
---@param values table
---@return moonpost.testing.SqlReply? reply
---@return fun()? apply
function Sql:inserted(statement, values)
  local name, rows = Table.read_insert(statement, values)
  local target = self.tables[name]
  if not (target and rows) then
    return nil
  end
  for _, row in ipairs(rows) do
    local fault = Table.check(row)
    if fault then
      return { error = fault }
    end
  end
  return { count = #rows }, function()
    for _, row in ipairs(rows) do
      target:insert(row)
    end
  end
end

---@private
---@param session moonpost.testing.SqlSession
---@param statement string
---@param query moonpost.testing.SqlQuery
function Sql:run(session, statement, query)
  local own_reply, apply = self:inserted(statement, query.values)
  local reply = self:stubbed(query) or own_reply
  if not reply then
    local line = text.line(text.clip(query.text:gsub("%s+", " "), 200))
    table.insert(self.missing, ("SQL %s (try t.sql:stub(%q, { rows = {} }))"):format(line, line:sub(1, 40)))
    reply = { error = "no stub matches this statement" }
  end
  self.queries[#self.queries + 1] = query
  if not (reply.error or reply.fail == "refuse") then
    session:record { query = query, apply = apply }
  end
  self:deliver(session, reply)
end

---@package
---@param session moonpost.testing.SqlSession
---@param statement string
---@param values table
---@param written string
function Sql:receive(session, statement, values, written)
  local purpose, name = statement:match "^/%* moonpost:(%l+) ([%w_.]+) %*/"
  local query = { text = written, values = table.move(values, 1, values.n, 1, {}), status = "failed" }
  query.time = self.world.epoch + self.world.now
  if purpose == "inbox" then
    local database = session.database or ""
    self.inboxes[database] = self.inboxes[database] or Inbox.new(self.world)
    return self.inboxes[database]:receive(session, name, values)
  elseif purpose then
    session.scanner, self.tables[name:lower()] = true, self.tables[name:lower()] or Table.new(self.world)
    return session:answer(Table.STATEMENTS[purpose](self:table(name), session, table.unpack(values, 1, values.n)))
  elseif text.starts(statement, "/* moonpost:setup") then
    errors.raise("invalid", "the test kit has message tables only when MOONPOST_SQL_URL names PostgreSQL")
  end
  local reply = statement == "COMMIT" and not session.scanner and self:stubbed(query, "commit")
  if reply then
    session:control((reply.error or reply.fail == "refuse") and "ROLLBACK" or "COMMIT")
    self:deliver(session, reply)
  elseif text.starts(statement, "/* moonpost:ping */") or session:control(statement) then
    session:answer()
  else
    self:run(session, statement, query)
  end
end

---@param machine moonpost.testing.Machine
---@return moonpost.SqlBinding
function Sql:binding(machine)
  local function send(session, statement, values, _, written)
    if not session.closed then
      self:receive(session, statement, values, written)
    end
  end
  local function url(database)
    return "postgres://sql.test/" .. (database or "test")
  end
  local driver = {}
  function driver.connect(id, settings)
    local session = Session.new(machine, id, send)
    session.database = settings.dbname
    self.sessions = list.filter(self.sessions, function(other)
      return not other.closed
    end)
    self.sessions[#self.sessions + 1] = session
    if self.away then
      session:lose(replies.FAILURES.refuse)
    else
      session:tell "open"
    end
    return session
  end
  return { postgres = driver, mysql = driver, url = url }
end

return Sql
