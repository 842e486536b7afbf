-- An in-memory Redis that answers as a durable, non-evicting 7.0 does, or says by name what it lacks.

local Client = require "moonpost.testing.redis.client"
local Keyspace = require "moonpost.testing.redis.keyspace"
local Server = require "moonpost.testing.server"
local errors = require "moonpost.errors"
local list = require "moonpost.testing.list"
local reply = require "moonpost.testing.redis.reply"
local sockets = require "moonpost.testing.sockets"

for group in ("keys strings hashes lists sets sorted ranges scan admin scripts"):gmatch "%a+" do
  require("moonpost.testing.redis." .. group)
end

---@class moonpost.testing.Redis: moonpost.testing.Server
---@field condition? "loading"|"replica"|"full"|"protected" It refuses commands as a Redis in that state does.
---@field maxmemory? integer It refuses for memory a command of more bytes than this.
---@field scripts table<string, function> By SHA-1.
---@field random moonpost.testing.Random
---@field cursors string[] The last name that each SCAN cursor has covered.
---@field blocked moonpost.testing.RedisClient[] Those that wait in a blocking pop, oldest first.
---@field monitor? fun(words: string[], result: any, script_key: string?) Sees each command that succeeds. One from a script comes with that script's first key.
---@field private databases table<integer, moonpost.testing.Keyspace>
---@field private skew number
---@field private own moonpost.testing.RedisClient
local Redis = setmetatable({}, Server)
Redis.__index = Redis

---@param world moonpost.testing.World
---@param host string
---@param port integer
---@return moonpost.testing.Redis
function Redis.new(world, host, port)
  local self = setmetatable({ scripts = {}, cursors = {}, blocked = {}, databases = {}, skew = 0 }, Redis)
  self:listen(world, "redis", host, port)
  self.random, self.own = world.random:fork(), Client.new(self)
  return self
end

---@param link moonpost.testing.Link
---@return moonpost.testing.Session
function Redis:accept(link)
  link:emit { "open" }
  return Client.new(self, link)
end

function Redis:forget()
  self.scripts = {}
end

---@return integer
function Redis:microseconds()
  local world = self.world
  return math.floor((world.epoch + self.skew) * 1e6 + 0.5) + math.floor(world.now * 1e6 + 0.5)
end

---@return integer
function Redis:milliseconds()
  return self:microseconds() // 1000
end

---@param seconds number
function Redis:step_clock(seconds)
  self.skew = self.skew + seconds
  self.world:touch()
end

---@param index integer
---@return moonpost.testing.Keyspace
function Redis:database(index)
  self.databases[index] = self.databases[index] or Keyspace.new(self)
  return self.databases[index]
end

---Fails the running command, and with it the spec.
---@param what string
function Redis:lack(what)
  self.world:lack("the test kit's Redis lacks " .. what)
  reply.fail("ERR the test kit's Redis lacks %s", what)
end

---Lets the clients in a blocking pop try again.
function Redis:wake_blocked()
  for _, client in ipairs(list.copy(self.blocked)) do
    client:retry()
  end
end

---Runs a command at once, even while the server is down. An error reply raises, and nothing blocks.
---@param ... string|number
---@return any reply A string, an integer, nil, or a list of these with false for nil.
function Redis:call(...)
  local condition = self.condition
  self.condition = nil
  local result = self.own:execute(sockets.words { ... })
  self.condition = condition
  self:wake_blocked()
  self.world:touch()
  if type(result) == "table" and result.err then
    errors.raise("refused", "%s", result.err)
  end
  return reply.plain(result) or nil
end

return Redis
