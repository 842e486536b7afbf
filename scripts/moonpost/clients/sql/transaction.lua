-- A transaction, with savepoints for the ones nested in it.
--
-- A statement that fails dooms its level on both databases, even if the caller catches the error. Otherwise
-- PostgreSQL would answer COMMIT with a silent rollback, and MySQL, after a deadlock, would commit what follows.

local errors = require "moonpost.errors"
local task = require "moonpost.async.task"

---@class moonpost.SqlTransaction
---@field pool moonpost.SqlPool
---@field scope? moonpost.Scope
---@field ended? boolean
---@field doomed? moonpost.Error What a statement or the commit failed with.
---@field package loan moonpost.SqlLoan
---@field package depth integer
---@field package undo? integer A level that was left by an error, and is rolled back before the next statement.
---@field package committing? boolean
local Transaction = {}
Transaction.__index = Transaction

---Keep it in a to-be-closed variable: that rolls back whatever was not committed.
---@param pool moonpost.SqlPool
---@param scope? moonpost.Scope Learns of a commit whose outcome is unknown.
---@return moonpost.SqlTransaction
function Transaction.new(pool, scope)
  return setmetatable({ pool = pool, scope = scope, loan = pool:lend(), depth = 0 }, Transaction)
end

function Transaction:begin()
  local deadline, begin = self.pool:deadline(), self.pool:statement "BEGIN"
  errors.check(self.loan:connect(deadline))
  local begun, err = self.loan:run(begin, deadline)
  if err and err.code == "unavailable" then
    -- Nothing has been done yet, so another connection will do as well.
    self.loan:release()
    errors.check(self.loan:connect(deadline))
    begun, err = self.loan:run(begin, deadline)
  end
  errors.check(begun, err)
end

---Makes the plain statements of the running task part of this transaction, until it ends.
function Transaction:enter()
  self.pool.transactions[task.waitable()] = self
end

---The transaction that a scope's task is in. Tasks are reused, so an entry counts only while its scope is running.
---@param pool moonpost.SqlPool
---@param scope moonpost.Scope
---@return moonpost.SqlTransaction?
function Transaction.current(pool, scope)
  local open = pool.transactions[scope.task]
  return open and not open.ended and open.scope.task == scope.task and open or nil
end

---@return boolean waiting Whether an answer is owed, or did not come in time.
function Transaction:unanswered()
  local connection = self.loan.connection
  return connection ~= nil and connection.busy or (self.doomed or {}).code == "timeout"
end

---Raises unless a statement may follow.
---@private
function Transaction:settle()
  if self.ended then
    errors.raise("invalid", "sql: this transaction has ended (use tx only inside its function)")
  elseif self.loan.connection.busy then
    errors.raise("invalid", "sql: this transaction is busy in another task (it runs one statement at a time)")
  end
  if self.undo then
    local savepoint, pool = "SAVEPOINT moonpost_" .. self.undo, self.pool
    self.undo = nil
    local undone, err = self.loan:run(pool:statement("ROLLBACK TO " .. savepoint), pool:deadline())
    if undone then
      undone, err = self.loan:run(pool:statement("RELEASE " .. savepoint), pool:deadline())
    end
    self.doomed = not undone and (self.doomed or err) or nil
  end
  local cause = self.doomed
  if cause then
    local message = "sql: the transaction cannot go on, because a statement in it failed: " .. cause.message
    error(errors.new(cause.code, message, { sqlstate = cause.sqlstate, errno = cause.errno, kind = cause.kind }), 0)
  end
end

---@param prepared moonpost.SqlStatement
---@return moonpost.SqlResult
function Transaction:run(prepared)
  self:settle()
  local result, err = self.loan:run(prepared, self.pool:deadline())
  if result and not result.in_transaction then
    result, err = nil, errors.new("invalid", "sql: this statement ended the transaction (run it outside of one)")
  end
  self.doomed = err
  return errors.check(result, err)
end

---@class moonpost.SqlSavepoint
---@field package transaction moonpost.SqlTransaction
---@field package depth integer
---@field package released? boolean
local Savepoint = {}
Savepoint.__index = Savepoint

---@return moonpost.SqlSavepoint savepoint For a to-be-closed variable.
function Transaction:savepoint()
  self:run(self.pool:statement("SAVEPOINT moonpost_" .. self.depth + 1))
  self.depth = self.depth + 1
  return setmetatable({ transaction = self, depth = self.depth }, Savepoint)
end

function Savepoint:commit()
  local transaction = self.transaction
  transaction:run(transaction.pool:statement("RELEASE SAVEPOINT moonpost_" .. self.depth))
  self.released = true
end

function Savepoint:__close()
  self.transaction.depth = self.depth - 1
  if not self.released then
    self.transaction.undo = self.depth
  end
end

function Transaction:commit()
  self:settle()
  self.ended, self.committing = true, not self.loan.connection.closed
  local result, err = self.loan:run(self.pool:statement "COMMIT", self.pool:deadline())
  if err and self.committing and err.code ~= "refused" then
    err.uncertain, err.message = true, err.message .. "; the commit may or may not have happened"
  else
    self.committing = false
  end
  self.doomed = err
  errors.check(result, err)
end

---@param self moonpost.SqlTransaction
local function roll_back(self)
  local loan <close> = self.loan
  loan:run(self.pool:statement "ROLLBACK", self.pool:deadline())
end

function Transaction:__close()
  local connection, scope = self.loan.connection, self.scope
  self.ended = true
  if self.committing and scope then
    scope.uncertain = true
  end
  if self.loan.in_transaction and connection and not (connection.busy or (scope and scope.stopped)) then
    -- This cannot wait, and the caller need not.
    self.pool.loop:spawn(roll_back, self)
  else
    self.loan:release()
  end
end

return Transaction
