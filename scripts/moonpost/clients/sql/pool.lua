-- A bounded set of connections, lent first come first served.
--
-- A loan is a to-be-closed variable, so a task that is abandoned at any wait gives back what it holds.

local Connection = require "moonpost.clients.sql.connection"
local errors = require "moonpost.errors"
local statement = require "moonpost.clients.sql.statement"
local task = require "moonpost.async.task"

-- A server can vanish without a word, and a statement that finds this out cannot safely be sent again.
-- So a connection that has rested this long must first answer a ping.
local TRUSTED_SECONDS = 0.5
local PING_SECONDS = 2

---@class moonpost.SqlPool
---@field loop moonpost.Loop
---@field target moonpost.SqlTarget
---@field package setup string[] Statements for each new connection.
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
---@param setup? string[]
---@return moonpost.SqlPool
function Pool.new(loop, target, setup)
  local pool = { loop = loop, target = target, setup = setup or {}, free = target.pool }
  pool.idle, pool.waiting, pool.lent = {}, {}, {}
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
    if not connection.closed then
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

---@param deadline number
---@return true? connected
---@return moonpost.Error? err
function Loan:connect(deadline)
  local pool = self.pool
  if not self:wait_turn(deadline) then
    local message = "sql: all %d connections stayed busy for %gs (the option pool in MOONPOST_SQL_URL sets how many)"
    return nil, errors.new("timeout", message:format(pool.target.pool, pool.target.timeout))
  elseif self:reuse(deadline) then
    return true
  elseif pool.closed then
    return nil, errors.new("unavailable", "sql: the worker is stopping")
  end
  local connection = Connection.new(pool.loop, pool.target)
  self.connection = connection
  ---@type any, moonpost.Error?
  local ready, err = connection:open(deadline)
  for _, written in ipairs(pool.setup) do
    if ready then
      ready, err = connection:run(pool:statement(written), deadline)
    end
  end
  if not ready then
    connection:close()
  end
  return ready and true, err
end

---@param prepared moonpost.SqlStatement
---@param deadline number
---@return moonpost.SqlResult?
---@return moonpost.Error? err
function Loan:run(prepared, deadline)
  local result, err = self.connection:run(prepared, deadline)
  if result then
    self.in_transaction = result.in_transaction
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
