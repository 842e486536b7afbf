-- One connection to one Redis server: logs in, matches replies to requests, and notices silence.

local endpoints = require "moonpost.clients.endpoints"
local errors = require "moonpost.errors"
local task = require "moonpost.async.task"

local CONNECT_SECONDS, SILENT_SECONDS = 5, 5

---@class moonpost.RedisConnection
---@field label string
---@field closed? moonpost.Error
---@field blocking? boolean Its commands may rightly stay unanswered.
---@field package loop moonpost.Loop
---@field package id integer
---@field package socket moonpost.RedisSocket
---@field package waiters table<integer, moonpost.Waiter>
---@field package head integer
---@field package tail integer
---@field package opening moonpost.Waiter
---@field package watch? moonpost.Timer
---@field package received integer
---@field package unsent integer
---@field package silent integer
local Connection = {}
Connection.__index = Connection

---Requests that were under way fail as uncertain: the server may have run them.
---@param reason? string
function Connection:close(reason)
  if self.closed then
    return
  end
  local message = ("Redis at %s is unavailable: %s"):format(self.label, reason or "the connection was closed")
  local refusal = reason and endpoints.tls_refusal(reason, "MOONPOST_REDIS_URL")
  self.closed = refusal and errors.new("refused", ("Redis at %s cannot be used: %s"):format(self.label, refusal))
    or errors.new("unavailable", message)
  self.socket:close()
  self.loop:unwatch(self.id)
  if self.watch then
    self.watch:cancel()
  end
  task.wake(self.opening, nil, self.closed)
  for index = self.head, self.tail do
    task.wake(self.waiters[index], nil, errors.new("unavailable", message, { uncertain = true }))
  end
  self.waiters = {}
end

---@package
function Connection:pull()
  while not self.closed do
    local event, value = self.socket:next()
    if not event then
      return
    elseif event == "open" then
      task.wake(self.opening, true)
    elseif event == "closed" or self.head > self.tail then
      self:close(tostring(value))
    else
      local waiter = self.waiters[self.head]
      self.waiters[self.head], self.head = nil, self.head + 1
      if event == "reply" then
        task.wake(waiter, value)
      else
        task.wake(waiter, nil, errors.new("redis", value))
      end
    end
  end
end

---Counts looks, not seconds, so that a pause of this process is not taken for the server's silence.
---@package
function Connection:look()
  self.watch = nil
  local received, unsent = self.socket:traffic()
  self.silent = (received > self.received or unsent < self.unsent) and 0 or self.silent + 1
  self.received, self.unsent = received, unsent
  if self.head > self.tail then
    self.silent = 0
  elseif self.silent >= SILENT_SECONDS then
    self:close(("no answer for %ds"):format(SILENT_SECONDS))
  else
    self.watch = self.loop:poll(1, self.look, self)
  end
end

---Sends a command without waiting for its reply.
---@param command (string|number)[]
---@return moonpost.Waiter
function Connection:post(command)
  local waiter = { task = false }
  self.waiters[self.tail + 1] = waiter
  self.socket:send(command)
  self.tail = self.tail + 1
  if not (self.watch or self.blocking or self.closed) then
    self.watch = self.loop:poll(1, self.look, self)
  end
  return waiter
end

---@param command (string|number)[]
---@param seconds number
---@return any reply False for a nil reply.
---@return moonpost.Error? err Of code "redis" if the server answered with an error.
function Connection:call(command, seconds)
  if self.closed then
    return nil, self.closed
  end
  local reply, err = task.wait(self:post(command), seconds)
  if err == "timeout" then
    err = errors.new("unavailable", ("Redis at %s did not answer in time"):format(self.label), { uncertain = true })
  end
  return reply, err
end

---@package
---@param endpoint moonpost.Endpoint
---@return moonpost.Error?
function Connection:log_in(endpoint)
  local commands = {}
  if endpoint.password then
    commands[1] = endpoint.user and { "AUTH", endpoint.user, endpoint.password } or { "AUTH", endpoint.password }
  end
  commands[#commands + 1] = (endpoint.database or 0) > 0 and { "SELECT", endpoint.database } or { "PING" }
  for _, command in ipairs(commands) do
    local _, err = self:call(command, CONNECT_SECONDS)
    if err and err.code ~= "redis" then
      return self.closed or errors.new("unavailable", err.message)
    elseif err and not (command[1] == "PING" and not err.message:find "^NOAUTH") then
      local passing = err.message:find "^LOADING" or err.message:find "^BUSY" or err.message:find "max number"
      local advice = command[1] == "SELECT" and not err.message:find "^NOAUTH" and "database number"
        or "user and password"
      local format = "Redis at %s refused the login: %s (check the %s in MOONPOST_REDIS_URL)"
      return errors.new(passing and "unavailable" or "refused", format:format(self.label, err.message, advice))
    end
  end
end

---@param loop moonpost.Loop
---@param endpoint moonpost.Endpoint
---@return moonpost.RedisConnection?
---@return moonpost.Error? err Of code "refused" if trying again will not help.
function Connection.open(loop, endpoint)
  local self = setmetatable({
    loop = loop,
    label = endpoints.label(endpoint),
    waiters = {},
    head = 1,
    tail = 0,
    opening = {},
    received = 0,
    unsent = 0,
    silent = 0,
  }, Connection)
  self.id = loop:watch(function()
    self:pull()
  end)
  self.socket = loop.host.redis.connect(self.id, endpoint)
  if not task.wait(self.opening, CONNECT_SECONDS) then
    self:close(("no connection within %ds"):format(CONNECT_SECONDS))
    return nil, self.closed
  end
  local err = self:log_in(endpoint)
  if err then
    self:close()
    return nil, err
  end
  return self
end

return Connection
