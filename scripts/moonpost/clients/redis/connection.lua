-- One connection to one Redis server: logs in, matches replies to requests, and notices silence.

local Queue = require "moonpost.async.queue"
local endpoints = require "moonpost.clients.endpoints"
local errors = require "moonpost.errors"
local refusals = require "moonpost.clients.redis.refusals"
local task = require "moonpost.async.task"

local CONNECT_SECONDS, SILENT_SECONDS = 5, 5

-- Kernels and proxies hold up to this much of a command out of our sight, and a slow link passes it on at this rate.
local BUFFERED_BYTES, SLOW_BYTES_PER_SECOND = 16 * 1024 * 1024, 256 * 1024

---@class moonpost.RedisWaiter
---@field bytes integer The size of its command.
---@field ends integer How many bytes the connection had been given, up to the end of its command.

---@class moonpost.RedisConnection
---@field label string
---@field closed? moonpost.Error
---@field blocking? boolean Its commands may rightly stay unanswered.
---@field turn? integer Which of the seeds it leads to.
---@field package loop moonpost.Loop
---@field package id integer
---@field package socket moonpost.RedisSocket
---@field package waiters moonpost.Queue
---@field retired? string Why it closes once its requests are answered.
---@field package opening moonpost.Waiter
---@field package greeting? moonpost.Error
---@field package watch? moonpost.Timer
---@field package received integer
---@field package posted integer
---@field package written integer
---@field package silent integer
local Connection = {}
Connection.__index = Connection

---Requests that were under way fail as uncertain: the server may have run them.
---@param reason? string
---@param hung_up? boolean The other side has ended it.
function Connection:close(reason, hung_up)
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
  while self.waiters.size > 0 do
    task.wake(self.waiters:pop(), nil, errors.new("unavailable", message, { uncertain = true, hung_up = hung_up }))
  end
end

---Closes it once the requests under way have their answers, so that none of them becomes uncertain.
---@param reason string
function Connection:retire(reason)
  self.retired = reason
  if self.waiters.size == 0 then
    self:close(reason)
  end
end

---@package
function Connection:pull()
  local waiters = self.waiters
  while not self.closed do
    local event, value = self.socket:next()
    if not event then
      return
    elseif event == "open" then
      task.wake(self.opening, true)
    elseif event == "closed" then
      self:close(tostring(value), true)
    elseif waiters.size == 0 then
      -- A server that will not have us says why before it is asked.
      self.greeting = event == "error" and errors.new("redis", value) or nil
      self:close(tostring(value))
    elseif event == "reply" then
      task.wake(waiters:pop(), value)
    else
      task.wake(waiters:pop(), nil, errors.new("redis", value))
    end
    if self.retired then
      self:retire(self.retired)
    end
  end
end

---Counts looks, not seconds, so that a pause of this process is not taken for the server's silence.
---@package
function Connection:look()
  self.watch = nil
  local received, unsent = self.socket:traffic()
  local oldest, written = self.waiters:peek(), self.posted - unsent
  local uploading = oldest and written > self.written and written < oldest.ends
  self.silent = (not oldest or uploading or received > self.received) and 0 or self.silent + 1
  self.received, self.written = received, written
  if not oldest then
    return
  elseif self.silent >= SILENT_SECONDS + math.min(oldest.bytes, BUFFERED_BYTES) // SLOW_BYTES_PER_SECOND then
    self:close(("no answer for %ds"):format(self.silent))
  else
    self.watch = self.loop:poll(1, self.look, self)
  end
end

---Sends a command without waiting for its reply.
---@param command (string|number)[]
---@param most? integer A command of more bytes is not sent.
---@return moonpost.RedisWaiter? waiter Nil if it was not sent.
function Connection:post(command, most)
  -- A handler may run out of memory at each of these steps. The waiter is queued once nothing else can fail, into a
  -- place that has been made for it, or every later reply would go to the wrong request.
  if not (self.watch or self.blocking or self.closed) then
    self.watch = self.loop:poll(1, self.look, self)
  end
  local waiter, waiters = { task = false, bytes = 0, ends = 0 }, self.waiters
  waiters:reserve()
  local bytes = self.socket:send(command, most)
  if bytes then
    waiters:push(waiter)
    waiter.bytes, waiter.ends, self.posted = bytes, self.posted + bytes, self.posted + bytes
    return waiter
  end
end

---@param command (string|number)[]
---@param seconds? number Without it, only the server's silence ends the wait.
---@param most? integer A command of more bytes is not sent, and then both results are nil.
---@return any reply False for a nil reply.
---@return moonpost.Error? err Of code "redis" if the server answered with an error.
function Connection:call(command, seconds, most)
  if self.closed then
    return nil, self.closed
  end
  local waiter = self:post(command, most)
  if not waiter then
    return nil
  end
  local reply, err = task.wait(waiter, seconds)
  if err == "timeout" then
    err = errors.new("unavailable", ("Redis at %s did not answer in time"):format(self.label), { uncertain = true })
  end
  return reply, err
end

---@package
---@param verb string? What we had asked.
---@param err moonpost.Error
---@return moonpost.Error? refusal Nil if the connection can be used all the same.
function Connection:judge_login(verb, err)
  local words = err.message
  if err.code ~= "redis" then
    return self.closed or errors.new("unavailable", words)
  elseif words:find "^DENIED " then
    local format = "Redis at %s refused the connection: %s (give it a password, and put that in MOONPOST_REDIS_URL)"
    return errors.new("refused", format:format(self.label, words:match "^[^.]*"))
  elseif not verb or words:find "^ERR max number of clients" or (verb ~= "PING" and refusals.state(err)) then
    return errors.new("unavailable", ("Redis at %s is unavailable: %s"):format(self.label, words))
  elseif verb ~= "PING" or words:find "^NOAUTH" then
    local advice = verb == "SELECT" and not words:find "^NOAUTH" and "database number" or "user and password"
    local format = "Redis at %s refused the login: %s (check the %s in MOONPOST_REDIS_URL)"
    return errors.new("refused", format:format(self.label, words, advice))
  end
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
    local refusal = self.greeting and self:judge_login(nil, self.greeting) or err and self:judge_login(command[1], err)
    if refusal then
      return refusal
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
    waiters = Queue.new(),
    opening = {},
    received = 0,
    posted = 0,
    written = 0,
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
