-- A bounded set of connections, lent first come first served.
--
-- A loan is a to-be-closed variable, so a task that is abandoned at any wait gives back what it holds.

local Condition = require "moonpost.async.condition"
local Connection = require "moonpost.clients.sql.connection"
local effect = require "moonpost.clients.effect"
local errors = require "moonpost.errors"
local statement = require "moonpost.clients.sql.statement"
local task = require "moonpost.async.task"

-- A server can vanish without a word, and a statement that finds this out cannot safely be sent again.
-- So a connection that has rested this long must first answer a ping.
local TRUSTED_SECONDS = 0.5
local PING_SECONDS, ANSWER_SECONDS = 2, 2

---Prepares each new connection, through a function that runs a statement on it and raises.
---@alias moonpost.SqlSetup fun(run: fun(written: string): moonpost.SqlResult)

---@class moonpost.SqlPool
---@field loop moonpost.Loop
---@field target moonpost.SqlTarget
---@field link? moonpost.Link Hears whether the server can be reached.
---@field transactions table<moonpost.Task, moonpost.SqlTransaction> The one that each task last began.
---@field package setup? moonpost.SqlSetup
---@field package question? moonpost.Condition Where those wait who asked whether the server answers.
---@field package era integer Connections of an earlier one are not used again.
---@field package free integer Loans that can be granted now.
---@field package idle moonpost.SqlConnection[]
---@field package waiting moonpost.SqlLoan[]
---@field package lent table<moonpost.SqlLoan, true>
---@field package closed? boolean
local Pool = {}
Pool.__index = Pool

Pool.PING = "/* moonpost:ping */ SELECT 1"

---@class moonpost.SqlLoan
---@field pool moonpost.SqlPool
---@field connection? moonpost.SqlConnection
---@field in_transaction? boolean
---@field task? moonpost.Task|false The loan is its own waiter.
local Loan = {}
Loan.__index = Loan

---@param loop moonpost.Loop
---@param target moonpost.SqlTarget
---@param setup? moonpost.SqlSetup
---@return moonpost.SqlPool
function Pool.new(loop, target, setup)
  local pool = { loop = loop, target = target, setup = setup, free = target.pool, era = 1 }
  pool.idle, pool.waiting, pool.lent, pool.transactions = {}, {}, {}, setmetatable({}, { __mode = "kv" })
  return setmetatable(pool, Pool)
end

---@param written string
---@param ... any
---@return moonpost.SqlStatement
function Pool:statement(written, ...)
  return statement.new(self.target.dialect, written, table.pack(...))
end

---@return number
function Pool:deadline()
  return self.loop.now() + self.target.timeout
end

---The loan takes a connection when it first runs a statement.
---@return moonpost.SqlLoan
function Pool:lend()
  return setmetatable({ pool = self }, Loan)
end

---@package
---@param err moonpost.Error? Why a new connection failed; nil if it did not.
function Pool:report(err)
  local link = not self.closed and self.link
  if link and err then
    link:fail(err)
  elseif link then
    link:recover()
  end
end

---Whether the server answers a new connection promptly. That tells an outage from a slow statement.
---@return boolean
function Pool:answers()
  if not self.question then
    self.question = Condition.new()
    self.loop:spawn(function(question)
      local connection <close> = Connection.new(self.loop, self.target)
      local deadline = self.loop.now() + ANSWER_SECONDS
      local _, err = connection:open(deadline)
      err = err or select(2, connection:run(self:statement(Pool.PING), deadline))
      self:report(err and errors.new("unavailable", err.message))
      self.question = nil
      question:notify_all(err and "no" or "yes")
    end, self.question)
  end
  return self.question:wait() == "yes"
end

function Pool:close()
  self.closed = true
  for _, connection in ipairs(self.idle) do
    connection:close()
  end
  for loan in pairs(self.lent) do
    if loan.connection then
      loan.connection:close "the worker is stopping"
    end
  end
  self.idle = {}
end

Pool.__close = Pool.close

---@private
---@param deadline number
---@return boolean granted
function Loan:wait_turn(deadline)
  local pool = self.pool
  if pool.free > 0 then
    pool.free, pool.lent[self] = pool.free - 1, true
  else
    local waiting = pool.waiting
    while waiting[1] and not waiting[1].task do
      table.remove(waiting, 1)
    end
    waiting[#waiting + 1] = self
    task.wait(self, deadline - pool.loop.now())
  end
  return pool.lent[self] == true
end

---@private
---@param deadline number
---@return boolean found
function Loan:reuse(deadline)
  local pool = self.pool
  while pool.idle[1] do
    local connection, now = table.remove(pool.idle), pool.loop.now()
    self.connection = connection
    if connection.era ~= pool.era or now - connection.opened_at > pool.target.max_age then
      connection:close()
    elseif not connection.closed then
      local limit = now + math.min(PING_SECONDS, (deadline - now) / 2)
      if now - connection.used_at < TRUSTED_SECONDS or connection:run(pool:statement(Pool.PING), limit) then
        return true
      end
      -- The others have rested longer still.
      connection:close()
      for index = #pool.idle, 1, -1 do
        table.remove(pool.idle, index):close()
      end
    end
  end
  return false
end

---@private
---@param deadline number
function Loan:prepare(deadline)
  local pool = self.pool
  local function run(written)
    return errors.check(self.connection:run(pool:statement(written), deadline))
  end
  if pool.target.collation then
    run("/* moonpost:ping */ SET NAMES utf8mb4 COLLATE " .. pool.target.collation)
  end
  if pool.setup then
    pool.setup(run)
  end
end

---@param deadline number
---@return true? connected
---@return moonpost.Error? err
function Loan:connect(deadline)
  local pool = self.pool
  if not self:wait_turn(deadline) then
    local message = "sql: all %d connections stayed busy for %gs (the option pool in %s sets how many)"
    return nil, errors.new("timeout", message:format(pool.target.pool, pool.target.timeout, pool.target.variable))
  elseif self:reuse(deadline) then
    pool:report(nil)
    return true
  elseif pool.closed then
    return nil, errors.new("unavailable", "sql: the worker is stopping")
  end
  local connection = Connection.new(pool.loop, pool.target)
  self.connection, connection.era = connection, pool.era
  ---@type any, moonpost.Error?
  local ready, err = connection:open(deadline)
  pool:report(err)
  if ready then
    -- Should the task be abandoned meanwhile, the connection is busy, and so is not kept.
    ready, err = pcall(self.prepare, self, deadline)
  end
  if not ready then
    connection:close()
    return nil, err
  end
  return true
end

---@param prepared moonpost.SqlStatement
---@param deadline number
---@return moonpost.SqlResult?
---@return moonpost.Error? err
function Loan:run(prepared, deadline)
  local span <close> = effect.span(task.waitable().scope, "sql", self.pool.target, prepared.written)
  local result, err = self.connection:run(prepared, deadline)
  if span then
    span:answered(err)
  end
  if result then
    self.in_transaction = result.in_transaction
  elseif err and err.kind == "read_only" then
    -- After a failover the address leads to the new primary, and the connections that we have to the old one.
    self.pool.era = self.pool.era + 1
  end
  return result, err
end

---Gives the connection back. One in an unknown state is closed, which stops its statement and rolls back.
function Loan:release()
  local pool, connection = self.pool, self.connection
  if connection and (connection.busy or connection.closed or self.in_transaction or pool.closed) then
    connection:close()
  elseif connection then
    pool.idle[#pool.idle + 1] = connection
  end
  self.connection = nil
  if not pool.lent[self] then
    return
  end
  pool.lent[self] = nil
  while pool.waiting[1] do
    local heir = table.remove(pool.waiting, 1)
    if task.wake(heir) then
      pool.lent[heir] = true
      return
    end
  end
  pool.free = pool.free + 1
end

Loan.__close = Loan.release

return Pool
