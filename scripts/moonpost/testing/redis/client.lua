-- One client of the in-memory Redis: finding and admitting its commands, transactions, and blocking.

local list = require "moonpost.testing.list"
local registry = require "moonpost.testing.redis.registry"
local reply = require "moonpost.testing.redis.reply"
local sockets = require "moonpost.testing.sockets"

local commands, define, fail = registry.commands, registry.define, reply.fail

local BLOCKED, QUEUED = {}, { ok = "QUEUED" }
local WHILE_LOADING =
  { auth = true, info = true, select = true, role = true, time = true, config = true, client = true }

---@class moonpost.testing.RedisClient: moonpost.testing.Session
---@field redis moonpost.testing.Redis
---@field db moonpost.testing.Keyspace
---@field name? string
---@field script? { wrote: boolean, first_key: string } Set while it runs a script.
---@field package heavy? boolean The command that it runs is larger than `maxmemory`.
---@field package transaction? { aborted?: boolean, running?: boolean, [integer]: string[] }
---@field private link? moonpost.testing.Link
---@field private waiting? string[][] A blocked command, and those sent after it.
---@field private timer? moonpost.Timer
local Client = {}
Client.__index = Client

---@param redis moonpost.testing.Redis
---@param link? moonpost.testing.Link
---@return moonpost.testing.RedisClient
function Client.new(redis, link)
  return setmetatable({ redis = redis, link = link, db = redis:database(0) }, Client)
end

---Fails a command that the server's state does not allow.
---@param command { name: string, writes: boolean?, grows: boolean? }
function Client:admit(command)
  local condition = self.redis.condition or (self.heavy and "full")
  if condition == "protected" then
    fail "DENIED Redis is running in protected mode because protected mode is enabled and no password is set."
  elseif condition == "loading" and not WHILE_LOADING[command.name] then
    fail "LOADING Redis is loading the dataset in memory"
  elseif condition == "replica" and command.writes then
    fail "READONLY You can't write against a read only replica."
  elseif condition == "full" and command.grows and not (self.script and self.script.wrote) then
    fail "OOM command not allowed when used memory > 'maxmemory'."
  end
end

---@param self moonpost.testing.RedisClient
---@param words string[]
---@return any reply
local function run(self, words)
  local redis, script, transaction = self.redis, self.script, self.transaction
  local command = commands[words[1]] or commands[words[1]:lower()] or redis:lack("the command " .. words[1]:upper())
  local arity = command.arity
  if #words ~= arity and (arity > 0 or #words < -arity) then
    if script then
      fail "ERR Wrong number of args calling Redis command from script"
    end
    reply.fail_arity(command.name)
  elseif script and not command.scriptable then
    fail "ERR This Redis command is not allowed from script"
  elseif redis.condition or self.heavy then
    self:admit(command)
  end
  if script then
    script.wrote = script.wrote or command.writes
  elseif transaction and not transaction.running then
    if command.name ~= "exec" and command.name ~= "discard" and command.name ~= "multi" then
      transaction[#transaction + 1] = words
      return QUEUED
    end
  end
  local result = command.run(self.db, words, self)
  if redis.monitor and result ~= BLOCKED then
    redis.monitor(words, result, script and script.first_key)
  end
  return result
end

---@param words string[]
---@return any reply An error too.
function Client:execute(words)
  local ok, result = pcall(run, self, words)
  if not ok and not (type(result) == "table" and result.err) then
    error(result, 0)
  elseif not ok and self.transaction then
    self.transaction.aborted = true
  end
  return result
end

---@private
---@param result any
function Client:answer(result)
  if type(result) == "table" and result.err then
    self.link:emit { "error", (result.err:gsub("[\r\n]", " ")) }
  else
    self.link:emit { "reply", reply.plain(result) }
  end
end

---@param words string[]
function Client:receive(words)
  if self.waiting then
    self.waiting[#self.waiting + 1] = words
    return
  end
  self.heavy = self.redis.maxmemory and sockets.size(words) > self.redis.maxmemory
  local result = self:execute(words)
  if result == BLOCKED then
    self.waiting = { words }
    table.insert(self.redis.blocked, self)
  else
    self:answer(result)
    if self.redis.blocked[1] then
      self.redis:wake_blocked()
    end
  end
end

---Forgets a blocked command.
function Client:close()
  if self.timer then
    self.timer:cancel()
  end
  self.waiting, self.timer = nil, nil
  list.remove(self.redis.blocked, self)
end

---@private
---@param result any That of the blocked command.
function Client:unblock(result)
  local waiting = self.waiting or {}
  self:close()
  self:answer(result)
  self.redis:wake_blocked()
  for index = 2, #waiting do
    self:receive(waiting[index])
  end
end

function Client:retry()
  if self.waiting then
    local result = self:execute(self.waiting[1])
    if result ~= BLOCKED then
      self:unblock(result)
    end
  end
end

---@param word string
---@return number seconds
function Client.timeout(word)
  local seconds = reply.float(word, "ERR timeout is not a float or out of range")
  return seconds >= 0 and seconds or fail "ERR timeout is negative"
end

---What a blocking command returns when it finds nothing. It is run again after each change, until its time is up.
---@param seconds number 0 is for ever.
---@param nothing? any Its reply then; nil by default.
---@return any reply
function Client:block(seconds, nothing)
  if self.transaction or not self.link then
    return nothing or false
  elseif seconds > 0 and not self.waiting then
    self.timer = self.redis.world:after(seconds, function()
      self:unblock(nothing or false)
    end)
  end
  return BLOCKED
end

define("MULTI", 1, "session", function(_, _, client)
  if client.transaction then
    return { err = "ERR MULTI calls can not be nested" }
  end
  client.transaction = {}
  return reply.OK
end)

define("DISCARD", 1, "session", function(_, _, client)
  local result = client.transaction and reply.OK or fail "ERR DISCARD without MULTI"
  client.transaction = nil
  return result
end)

define("EXEC", 1, "session", function(_, _, client)
  local transaction, results = client.transaction or fail "ERR EXEC without MULTI", {}
  if transaction.aborted then
    results = { err = "EXECABORT Transaction discarded because of previous errors." }
  else
    transaction.running = true
    for index, words in ipairs(transaction) do
      results[index] = client:execute(words)
    end
  end
  client.transaction = nil
  return results
end)

return Client
