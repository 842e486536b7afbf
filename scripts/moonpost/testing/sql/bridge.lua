-- Carries the statements of simulated workers to a real database.
--
-- A statement takes no virtual time: the world stands still until it is answered. The exception is one that waits for
-- the lock of a transaction whose handler is itself waiting, since only the virtual clock can end that.

local Condition = require "moonpost.async.condition"
local Connection = require "moonpost.clients.sql.connection"
local errors = require "moonpost.errors"
local list = require "moonpost.testing.list"
local text = require "moonpost.text"

local PATIENCE_SECONDS = 120
-- MySQL refreshes its list of transactions only when that has not been read for a tenth of a second.
local LOOK_SECONDS = { postgres = 0.01, mysql = 0.11 }
local OWN_ID = { postgres = "SELECT pg_backend_pid() AS id", mysql = "SELECT connection_id() AS id" }
local LOCKED_OUT = {
  postgres = "SELECT pid AS id FROM pg_locks WHERE NOT granted",
  mysql = "SELECT trx_mysql_thread_id AS id FROM information_schema.innodb_trx WHERE trx_state = 'LOCK WAIT'",
}
local CLOCKS = {
  postgres = { ["now%(%)"] = "(now() + interval '%.6f seconds')" },
  mysql = {
    ["now%(6%)"] = "(now(6) + INTERVAL %.6f SECOND)",
    ["utc_timestamp%(6%)"] = "(utc_timestamp(6) + INTERVAL %.6f SECOND)",
  },
}

---@class moonpost.testing.Bridge
---@field away? boolean
---@field losses string[] Pieces of the statements whose answers are to be lost, in lower case.
---@field world moonpost.testing.World
---@field package loop moonpost.Loop The real one.
---@field package dialect moonpost.SqlDialect
---@field package ask fun(written: string): moonpost.SqlRow[]
---@field package sessions moonpost.testing.RealSession[]
---@field package chores integer
---@field package news? boolean
---@field package changed moonpost.Condition
local Bridge = {}
Bridge.__index = Bridge

---@class moonpost.testing.RealSession: moonpost.SqlSocket
---@field package bridge moonpost.testing.Bridge
---@field package machine moonpost.testing.Machine
---@field package id integer
---@field package connection moonpost.SqlConnection
---@field package events table[]
---@field package server_id? integer
---@field package state "busy"|"locked out"|"idle"|"closed"
---@field package holding? boolean It is in a transaction.
---@field package listening? boolean
---@field package writer? boolean It has run a statement of the app's, which may have added to a message table.
local Session = {}
Session.__index = Session

---@param world moonpost.testing.World
---@param loop moonpost.Loop
---@param dialect moonpost.SqlDialect
---@param ask fun(written: string): moonpost.SqlRow[] Runs a statement on a connection of the kit's own.
---@return moonpost.testing.Bridge
function Bridge.new(world, loop, dialect, ask)
  local self = { world = world, loop = loop, dialect = dialect, ask = ask, sessions = {}, chores = 0, losses = {} }
  self.changed = Condition.new()
  return setmetatable(self, Bridge)
end

---@package
function Bridge:stir()
  self.news = true
  self.changed:notify_all()
end

---Whoever was locked out may be free now.
---@package
function Bridge:unlock()
  for _, session in ipairs(self.sessions) do
    session.state = session.state == "locked out" and "busy" or session.state
  end
end

---@package
---@param ... any An event.
function Session:tell(...)
  if self.state ~= "closed" then
    self.events[#self.events + 1] = { ... }
    self.machine:signal(self.id)
    self.bridge:stir()
  end
end

function Session:next()
  return table.unpack(table.remove(self.events, 1) or {})
end

function Session:close()
  if self.state ~= "closed" then
    self.state = "closed"
    self.connection:close()
    list.remove(self.bridge.sessions, self)
    self.bridge:unlock()
  end
end

---@package
---@param reason string
function Session:lose(reason)
  self:tell("closed", reason)
  self:close()
end

---@package
---@param prepared moonpost.SqlStatement
---@param result moonpost.SqlResult?
---@param err moonpost.Error?
function Session:answer(prepared, result, err)
  local bridge = self.bridge
  if self.state == "closed" then
    return
  elseif self.holding then
    bridge:unlock()
  end
  self.state, self.holding = "idle", result and result.in_transaction or not result and self.holding
  for index, piece in ipairs(bridge.losses) do
    if prepared.written:lower():find(piece, 1, true) then
      table.remove(bridge.losses, index)
      return self:lose "the connection was reset"
    end
  end
  if result then
    self:tell("result", result)
  elseif err and err.code == "refused" then
    self:tell("error", err.reason, err.sqlstate, err.errno)
  elseif err and err.code == "limit" then
    self:tell "limit"
  else
    self:lose(tostring(err))
  end
end

function Session:send(statement, values, limit, written)
  local bridge, ours = self.bridge, text.starts(statement, "/* moonpost:")
  if self.state == "closed" then
    return
  end
  -- Our own statements follow the virtual clock, so that `t:advance` makes rows due and old.
  for pattern, later in pairs(ours and CLOCKS[bridge.dialect] or {}) do
    statement = statement:gsub(pattern, later:format(bridge.world.now))
  end
  self.state, self.listening = "busy", self.listening or text.starts(statement, "/* moonpost:listen")
  self.writer = self.writer or not (ours or statement == "BEGIN" or statement == "COMMIT")
  local prepared = { text = statement, values = values, limit = limit, written = written }
  bridge.loop:spawn(function()
    self:answer(prepared, self.connection:run(prepared, bridge.loop.now() + PATIENCE_SECONDS))
    if self.writer and not self.holding then
      self.writer = false
      bridge:notify()
    end
  end)
end

---Stands in for NOTIFY, which would come at no certain time.
function Bridge:notify()
  for _, session in ipairs(self.sessions) do
    if session.listening then
      session:tell "notice"
    end
  end
  self.world:touch()
end

---@param machine moonpost.testing.Machine
---@param id integer
---@param target moonpost.SqlTarget
---@return moonpost.testing.RealSession
function Bridge:connect(machine, id, target)
  local connection = Connection.new(self.loop, target)
  local session = { bridge = self, machine = machine, id = id, connection = connection, events = {}, state = "busy" }
  table.insert(self.sessions, setmetatable(session, Session))
  if self.away then
    session:lose "connection refused"
    return session
  end
  self.loop:spawn(function()
    local deadline, own_id = self.loop.now() + PATIENCE_SECONDS, OWN_ID[self.dialect]
    local result, err = nil, select(2, connection:open(deadline))
    if not err then
      result, err = connection:run({ text = own_id, written = own_id, values = { n = 0 } }, deadline)
    end
    if result and session.state ~= "closed" then
      session.state, session.server_id = "idle", result.rows[1].id
      session:tell "open"
    else
      session:lose(tostring(err))
    end
  end)
  return session
end

---@param reason string
function Bridge:cut(reason)
  for _, session in ipairs(list.copy(self.sessions)) do
    session:lose(reason)
  end
  self.world:touch()
end

---Runs `fn` as a real task, with the world at a standstill, and then `done` with what `pcall` gave.
---@param fn function
---@param done fun(ok: boolean, result: any)
function Bridge:chore(fn, done)
  self.chores = self.chores + 1
  self.loop:spawn(function()
    done(pcall(fn))
    self.chores = self.chores - 1
    self:stir()
  end)
end

---@private
---@return boolean busy Whether an answer is to be expected.
---@return boolean holding Whether a transaction is open while its worker does something else.
function Bridge:survey()
  local busy, holding = self.chores > 0, false
  for _, session in ipairs(list.copy(self.sessions)) do
    if not session.machine.alive then
      session:close()
    end
  end
  for _, session in ipairs(self.sessions) do
    busy, holding = busy or session.state == "busy", holding or (session.state == "idle" and session.holding == true)
  end
  return busy, holding
end

---Waits, in real time, until a worker has news or none is to be expected.
---@return boolean news
function Bridge:await()
  local deadline = self.loop.now() + PATIENCE_SECONDS
  while not self.news do
    local busy, holding = self:survey()
    if not busy then
      return false
    elseif self.loop.now() > deadline then
      errors.raise("timeout", "the spec's database has not answered for %ds", PATIENCE_SECONDS)
    elseif not self.changed:wait(LOOK_SECONDS[self.dialect]) and holding then
      for _, row in ipairs(self.ask(LOCKED_OUT[self.dialect])) do
        for _, session in ipairs(self.news and {} or self.sessions) do
          session.state = session.state == "busy" and session.server_id == row.id and "locked out" or session.state
        end
      end
    end
  end
  self.news = false
  return true
end

return Bridge
