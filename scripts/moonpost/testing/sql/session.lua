-- One connection to the test kit's database: the socket that the client sees, and its transaction.

---Something that a statement did, and that lasts only if its transaction commits.
---@class moonpost.testing.SqlChange
---@field query { status: string? }
---@field apply? fun()
---@field undo? fun()

---@class moonpost.testing.SqlSession: moonpost.SqlSocket
---@field closed? boolean
---@field database? string
---@field scanner? boolean It has run a statement of the table scanner.
---@field cancel? fun() Withdraws the reply that is on its way.
---@field private machine moonpost.testing.Machine
---@field private id integer
---@field private events table[]
---@field private changes? moonpost.testing.SqlChange[] Present in a transaction.
---@field private savepoints table<string, integer>
local Session = {}
Session.__index = Session

---@param machine moonpost.testing.Machine
---@param id integer
---@param send fun(self: moonpost.testing.SqlSession, text: string, values: table, limit: integer, written: string)
---@return moonpost.testing.SqlSession
function Session.new(machine, id, send)
  return setmetatable({ machine = machine, id = id, send = send, events = {}, savepoints = {} }, Session)
end

---@param ... any An event.
function Session:tell(...)
  if not self.closed then
    self.events[#self.events + 1] = { ... }
    self.machine:signal(self.id)
  end
end

---@param rows? moonpost.SqlRow[]
---@param count? integer
---@param insert_id? integer
function Session:answer(rows, count, insert_id)
  local result = { rows = rows or {}, count = count or #(rows or {}), insert_id = insert_id }
  result.in_transaction = self.changes ~= nil
  self:tell("result", result)
end

function Session:next()
  return table.unpack(table.remove(self.events, 1) or {})
end

---@return boolean
function Session:locking()
  return self.changes ~= nil and self.machine.alive
end

---@param change moonpost.testing.SqlChange
function Session:record(change)
  if self.changes then
    change.query.status, self.changes[#self.changes + 1] = "open", change
    return
  end
  change.query.status = "committed"
  if change.apply then
    change.apply()
  end
end

---@private
---@param kept integer
function Session:roll_back(kept)
  while self.changes and #self.changes > kept do
    local change = table.remove(self.changes)
    change.query.status = "rolled back"
    if change.undo then
      change.undo()
    end
  end
end

---Carries out a statement that begins, ends or divides a transaction.
---@param statement string
---@return boolean was_one
function Session:control(statement)
  local verb, savepoint = statement:match "^([%u ]*)SAVEPOINT (moonpost_%d+)$"
  local changes = self.changes or {}
  if statement == "BEGIN" then
    self.changes = changes
  elseif statement == "COMMIT" or statement == "ROLLBACK" then
    self:roll_back(statement == "COMMIT" and #changes or 0)
    self.changes = nil
    for _, change in ipairs(changes) do
      self:record(change)
    end
  elseif verb == "" then
    self.savepoints[savepoint] = #changes
  elseif verb == "ROLLBACK TO " then
    self:roll_back(self.savepoints[savepoint])
  else
    return verb ~= nil
  end
  return true
end

---Ends the session from the server's side.
---@param reason string
function Session:lose(reason)
  self:tell("closed", reason)
  self:close()
end

function Session:close()
  self.closed = true
  self:control "ROLLBACK"
  if self.cancel then
    self.cancel()
  end
end

return Session
