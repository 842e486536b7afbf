-- One connection to the database, in waiting style.

local errors = require "moonpost.errors"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

---@class moonpost.SqlConnection
---@field loop moonpost.Loop
---@field target moonpost.SqlTarget
---@field busy boolean An answer is owed. It stays set when the waiting task was abandoned.
---@field closed? string Why it has ended.
---@field used_at number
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
  return setmetatable({ loop = loop, target = target, busy = true, used_at = loop.now() }, Connection)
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
    local event, first, second = self.socket:next()
    if not event then
      return
    elseif event == "notice" then
      if self.on_news then
        self.on_news()
      end
    elseif not task.wake(self, event, { first, second }) then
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
---@param address string? Absent for a socket's path.
---@param seconds number
---@return string? reason Why it failed.
function Connection:log_in(address, seconds)
  local settings = { hostaddr = address, connect_timeout = tostring(math.ceil(seconds)) }
  for name, value in pairs(self.target.settings) do
    settings[name] = value
  end
  self.id = self.loop:watch(function()
    self:pull()
  end)
  self.socket = self.loop.host.sql[self.target.dialect].connect(self.id, settings)
  local event, details = task.wait(self, seconds)
  if event == "open" then
    return nil
  end
  self:drop_socket()
  return event and one_line(details[1]) or "no answer in time"
end

---Tries each of the host's addresses.
---@param deadline number
---@return true? opened
---@return moonpost.Error? err
function Connection:open(deadline)
  local target, now = self.target, self.loop.now
  local name = target.settings.host
  ---@type (string|false)[]?, string?
  local addresses, reason = { false }, nil
  if not text.starts(name, "/") then
    addresses, reason = resolve(self.loop, name, math.min(target.connect_timeout, deadline - now()))
  end
  local reasons = { reason }
  for index, address in ipairs(addresses or {}) do
    -- A silent address must leave time for the others.
    local share = math.max(deadline - now(), 0.001) / (#addresses - index + 1)
    reason = self.closed or self:log_in(address or nil, math.min(target.connect_timeout, share))
    if not reason then
      self.busy, self.used_at = false, now()
      return true
    elseif reason ~= reasons[#reasons] then
      reasons[#reasons + 1] = reason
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
    self.socket:send(statement.text, statement.values, target.max_result, statement.written)
    event, details = task.wait(self, math.max(0, deadline - self.loop.now()))
    self.busy, self.used_at = false, self.loop.now()
  end
  if event == "result" then
    return details[1] --[[@as moonpost.SqlResult]]
  elseif event == "error" then
    return nil, errors.new("refused", "sql: " .. text.clip(details[1], 1000), { sqlstate = details[2] })
  end
  self:close()
  if event == "closed" then
    return nil, errors.new("unavailable", ("lost %s: %s"):format(target.label, one_line(details[1])))
  elseif event == "limit" then
    local message = "sql: the result is over %d KiB (select less, or raise max_result in MOONPOST_SQL_URL)"
    return nil, errors.new("limit", message:format(target.max_result >> 10))
  end
  local message = "sql: no answer from %s in %gs (the option timeout in MOONPOST_SQL_URL sets this)"
  return nil, errors.new("timeout", message:format(target.label, target.timeout))
end

return Connection
