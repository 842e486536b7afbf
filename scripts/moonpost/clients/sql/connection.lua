-- One connection to the database, in waiting style.

local errors = require "moonpost.errors"
local refusal = require "moonpost.clients.sql.refusal"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local READ_ONLY = "/* moonpost:ping */ SELECT @@global.read_only = 0 AS writable"

---@class moonpost.SqlConnection
---@field loop moonpost.Loop
---@field target moonpost.SqlTarget
---@field busy boolean An answer is owed. It stays set when the waiting task was abandoned.
---@field closed? string Why it has ended.
---@field used_at number
---@field opened_at number
---@field era? integer Its pool's, when it was opened.
---@field task? moonpost.Task|false The connection is its own waiter.
---@field on_news? fun() Called on a NOTIFY, and when the connection ends.
---@field private id? integer
---@field private socket? moonpost.SqlSocket
local Connection = {}
Connection.__index = Connection

---@param loop moonpost.Loop
---@param target moonpost.SqlTarget
---@return moonpost.SqlConnection
function Connection.new(loop, target)
  local now = loop.now()
  return setmetatable({ loop = loop, target = target, busy = true, used_at = now, opened_at = now }, Connection)
end

---@private
function Connection:drop_socket()
  if self.socket then
    self.socket:close()
    self.loop:unwatch(self.id)
    self.socket = nil
  end
end

---@param reason? string
function Connection:close(reason)
  self:drop_socket()
  self.closed = self.closed or reason or "the connection was closed"
  task.wake(self, "closed", { self.closed })
  if self.on_news then
    self.on_news()
  end
end

Connection.__close = function(self)
  self:close()
end

---@param reason string A driver's words, which may run over several lines.
---@return string
local function one_line(reason)
  return (text.clip(reason, 1000):gsub("%s+", " "):gsub(" $", ""))
end

---@private
function Connection:pull()
  while self.socket do
    local event, first, second, third = self.socket:next()
    if not event then
      return
    elseif event == "notice" then
      if self.on_news then
        self.on_news()
      end
    elseif not task.wake(self, event, { first, second, third }) then
      -- What nobody waits for is the end of an idle connection, or an answer that came too late.
      self:close(event == "closed" and first or nil)
    end
  end
end

---@param loop moonpost.Loop
---@param name string
---@param seconds number
---@return string[]? addresses
---@return string? reason
local function resolve(loop, name, seconds)
  local waiter = {}
  local id = loop:watch(function()
    task.wake(waiter, true)
  end)
  local lookup = loop.host.resolver.lookup(id, name)
  local _ <close> = setmetatable({}, {
    __close = function()
      lookup:close()
      loop:unwatch(id)
    end,
  })
  if not task.wait(waiter, seconds) then
    return nil, "the name was not resolved in time"
  end
  return lookup:result()
end

---@private
---@param seconds number
---@return string? event Nil if the time ran out.
---@return any details
function Connection:ask_read_only(seconds)
  self.socket:send(READ_ONLY, { n = 0 }, self.target.max_result, READ_ONLY)
  local event, details = task.wait(self, seconds)
  if event == "result" then
    return details[1].rows[1].writable == 1 and "open" or "closed", { "the server is read-only" }
  end
  return event, details
end

---@private
---@param server { host: string, port: string }
---@param address string? Absent for a socket's path.
---@param seconds number
---@return string? reason Why it failed.
function Connection:log_in(server, address, seconds)
  local target, ends = self.target, self.loop.now() + seconds
  local settings = { hostaddr = address, connect_timeout = tostring(math.ceil(seconds)) }
  for name, value in pairs(target.settings) do
    settings[name] = value
  end
  settings.host, settings.port = server.host, server.port
  self.id = self.loop:watch(function()
    self:pull()
  end)
  self.socket = self.loop.host.sql[target.dialect].connect(self.id, settings)
  local event, details = task.wait(self, seconds)
  if event == "open" and self.socket and target.servers[2] and target.dialect == "mysql" then
    -- libpq does this by itself.
    event, details = self:ask_read_only(math.max(0, ends - self.loop.now()))
  end
  if event == "open" then
    return nil
  end
  self:drop_socket()
  return event and one_line(details[1]) or "no answer in time"
end

---Tries each address of one server.
---@private
---@param server { host: string, port: string }
---@param deadline number
---@param reasons string[] Gets why it failed.
---@return boolean opened
function Connection:try(server, deadline, reasons)
  local limit, now = self.target.connect_timeout, self.loop.now
  local addresses = { false } ---@type (string|false)[]?
  if not text.starts(server.host, "/") then
    local reason
    addresses, reason = resolve(self.loop, server.host, math.min(limit, deadline - now()))
    reasons[#reasons + 1] = reason
  end
  for index, address in ipairs(addresses or {}) do
    -- A silent address must leave time for the others.
    local share = math.max(deadline - now(), 0.001) / (#addresses - index + 1)
    local reason = self.closed or self:log_in(server, address or nil, math.min(limit, share))
    if not reason then
      return true
    elseif reason ~= reasons[#reasons] then
      reasons[#reasons + 1] = reason
    end
  end
  return false
end

---Of several servers it takes one that can be written to, and tries first the one that last was.
---@param deadline number
---@return true? opened
---@return moonpost.Error? err
function Connection:open(deadline)
  local target, now, reasons = self.target, self.loop.now, {}
  local servers, first = target.servers, target.last_server or 1
  for tried = 0, #servers - 1 do
    local place = (first - 1 + tried) % #servers + 1
    if self:try(servers[place], now() + (deadline - now()) / (#servers - tried), reasons) then
      self.busy, self.used_at, target.last_server = false, now(), place
      return true
    end
  end
  self:close()
  return nil, errors.new("unavailable", ("cannot connect to %s: %s"):format(target.label, table.concat(reasons, "; ")))
end

---After any failure but a refusal the connection is closed, which stops the statement.
---@param statement moonpost.SqlStatement
---@param deadline number
---@return moonpost.SqlResult?
---@return moonpost.Error? err
function Connection:run(statement, deadline)
  local target = self.target
  ---@type string?, any
  local event, details = "closed", { self.closed }
  if self.socket then
    self.busy = true
    self.socket:send(statement.text, statement.values, statement.limit or target.max_result, statement.written)
    event, details = task.wait(self, math.max(0, deadline - self.loop.now()))
    self.busy, self.used_at = false, self.loop.now()
  end
  if event == "result" then
    return details[1] --[[@as moonpost.SqlResult]]
  elseif event == "error" then
    return nil, refusal(details[1], details[2], details[3])
  end
  self:close()
  if event == "closed" then
    return nil, errors.new("unavailable", ("lost %s: %s"):format(target.label, one_line(details[1])))
  elseif event == "limit" then
    local message = "sql: the result is over %d KiB (select less, or raise max_result in %s)"
    return nil, errors.new("limit", message:format(target.max_result >> 10, target.variable))
  end
  local message = "sql: no answer from %s in %gs (the option timeout in %s sets this)"
  return nil, errors.new("timeout", message:format(target.label, target.timeout, target.variable))
end

return Connection
