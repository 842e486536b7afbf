-- A message table in memory. It answers the scanner's statements, which it knows by their names.

local Store = require "moonpost.roles.scanner.tables.store"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local list = require "moonpost.testing.list"
local text = require "moonpost.text"

local COLUMNS = { route = true, body = true, id = true, headers = true, key = true, due_at = true }

---@class moonpost.testing.TableRow: moonpost.TableRow
---@field status 0|1|2 Waiting, sent or failed.
---@field error? string
---@field due_at number Unix seconds.

---@class moonpost.testing.NewRow
---@field route string
---@field body string|table A table is stored as JSON.
---@field id? string|integer
---@field headers? string|table
---@field key? string|integer
---@field due_at? number Unix seconds.

---@class moonpost.testing.Table
---@field rows moonpost.testing.TableRow[]
---@field private world moonpost.testing.World
---@field private last_seq integer
---@field package locks table<moonpost.testing.TableRow, moonpost.testing.SqlSession>
---@field package listeners moonpost.testing.SqlSession[]
local Table = {}
Table.__index = Table

---@param world moonpost.testing.World
---@return moonpost.testing.Table
function Table.new(world)
  return setmetatable({ world = world, rows = {}, last_seq = 0, locks = {}, listeners = {} }, Table)
end

---@param value any
---@return string?
function Table.stored(value)
  return type(value) == "table" and assert(json.encode(value)) or value ~= nil and tostring(value) or nil
end

---@param given moonpost.testing.NewRow
---@return string? fault
function Table.check(given)
  for _, name in ipairs(text.keys(given)) do
    if not COLUMNS[name] then
      return ("a message table has no column %s to insert (%s)"):format(text.quote(name), text.suggest(name, COLUMNS))
    end
  end
  if given.due_at and type(given.due_at) ~= "number" then
    return "the test kit takes due_at as Unix seconds"
  end
  return not (given.route and given.body) and "a row of a message table needs a route and a body" or nil
end

---@param given moonpost.testing.NewRow
---@return string id
function Table:insert(given)
  local fault = Table.check(given)
  if fault then
    errors.raise("invalid", "%s", fault)
  end
  self.last_seq = self.last_seq + 1
  local id = Table.stored(given.id) or ("row-%d"):format(self.last_seq)
  self.rows[#self.rows + 1] = {
    seq = self.last_seq,
    id = id,
    route = given.route,
    body = Table.stored(given.body),
    headers = Table.stored(given.headers),
    key = Table.stored(given.key),
    due_at = given.due_at or self:now(),
    status = 0,
    attempts = 0,
  }
  for _, session in ipairs(self.listeners) do
    session:tell "notice"
  end
  self.world:touch()
  return id
end

---@package
---@return number
function Table:now()
  return self.world.epoch + self.world.now
end

---@package
---@param array string As PostgreSQL spells one.
---@return moonpost.testing.TableRow[]
function Table:listed(array)
  local wanted = {}
  for seq in array:gmatch "%d+" do
    wanted[tonumber(seq)] = true
  end
  return list.filter(self.rows, function(row)
    return wanted[row.seq]
  end)
end

---@package
---@param array string
---@param seconds number
---@param changes table
function Table:update(array, seconds, changes)
  for _, row in ipairs(self:listed(array)) do
    if row.status == 0 or changes.status == 1 then
      row.due_at, row.status = self:now() + seconds, changes.status or row.status
      row.attempts, row.error =
        changes.attempts or row.attempts, changes.status ~= 1 and (changes.error or row.error) or nil
    end
  end
end

---@package
---@return table[] rows The first due ones that have a key.
function Table:keyed()
  local found = {}
  for _, row in ipairs(self.rows) do
    if row.key and row.status == 0 and row.due_at <= self:now() and #found < Store.BATCH_ROWS then
      found[#found + 1] = { seq = row.seq, size = #row.body, headers_size = #(row.headers or "") }
    end
  end
  return found
end

---Each takes the session and the statement's values, and gives the rows and the count.
---@type table<string, fun(self: moonpost.testing.Table, session: moonpost.testing.SqlSession, ...): table[]?, integer?>
Table.STATEMENTS = {
  next = function(self)
    local soonest = math.huge
    for _, row in ipairs(self.rows) do
      soonest = row.status == 0 and math.min(soonest, row.due_at) or soonest
    end
    return { soonest < math.huge and { seconds = soonest - self:now() } or nil }
  end,
  form = function() end,
  steer = function() end,
  column = function()
    return { { found = 1 } }
  end,
  anykey = Table.keyed,
  keyed = Table.keyed,
  lock = function(self, session)
    local found = {}
    for _, row in ipairs(self.rows) do
      local holder = self.locks[row]
      if row.status == 0 and row.due_at <= self:now() and not row.key and not (holder and holder:locking()) then
        self.locks[row] = session
        found[#found + 1] = { seq = row.seq, size = #row.body, headers_size = #(row.headers or "") }
      end
      if #found == Store.BATCH_ROWS then
        break
      end
    end
    return found
  end,
  read = function(self, _, body_limit, _, array)
    local found = {}
    for index, row in ipairs(self:listed(array)) do
      self.locks[row] = nil
      found[index] = { seq = row.seq, id = row.id, route = row.route, headers = row.headers, key = row.key }
      found[index].attempts, found[index].body = row.attempts, #row.body <= body_limit and row.body or nil
    end
    return found
  end,
  postpone = function(self, _, seconds, array)
    self:update(array, seconds, {})
  end,
  sent = function(self, _, array)
    self:update(array, 0, { status = 1 })
  end,
  retry = function(self, _, seconds, attempts, reason, array)
    self:update(array, seconds, { attempts = attempts, error = reason })
  end,
  failed = function(self, _, attempts, reason, array)
    self:update(array, 0, { status = 2, attempts = attempts, error = reason })
  end,
  prune = function(self, _, seconds)
    local before = #self.rows
    self.rows = list.filter(self.rows, function(row)
      return row.status ~= 1 or row.due_at >= self:now() + seconds
    end)
    return nil, before - #self.rows
  end,
  listen = function(self, session)
    self.listeners[#self.listeners + 1] = session
  end,
}

---Reads an INSERT whose values are all placeholders, plain strings or numbers.
---@param statement string With `$1` placeholders.
---@param values table
---@return string? table_name
---@return moonpost.testing.NewRow[]? rows
function Table.read_insert(statement, values)
  local name, columns, from = statement:lower():match '^%s*insert%s+into%s+([%w_."]+)%s*(%b())%s*values()'
  if not name then
    return nil
  end
  local literals = {}
  local tuples = statement:sub(from):gsub("'([^']*)'", function(literal)
    literals[#literals + 1] = literal
    return "#" .. #literals
  end)
  local rows = {}
  local rest = tuples:gsub("%s*%(([^()]*)%)%s*[,;]?%s*", function(tuple)
    local row, cells = {}, (tuple .. ","):gmatch "%s*(.-)%s*,"
    for column in columns:gmatch "[%w_]+" do
      local cell = cells() or ""
      local mark, number = cell:match "^([$#])(%d+)$"
      if not (mark or tonumber(cell)) then
        return nil
      end
      row[column] = not mark and tonumber(cell) or (mark == "$" and values or literals)[tonumber(number)]
    end
    rows[#rows + 1] = row
    return ""
  end)
  return name:gsub('"', ""), rest == "" and rows or nil
end

return Table
