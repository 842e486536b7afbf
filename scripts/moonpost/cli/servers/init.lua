-- A private RabbitMQ and a private Redis, started and stopped together, and with them any PostgreSQL.

local RabbitMQ = require "moonpost.cli.servers.rabbitmq"
local Redis = require "moonpost.cli.servers.redis"

---@class moonpost.Servers
---@field rabbitmq moonpost.RabbitMQServer
---@field redis moonpost.RedisServer
---@field postgres? moonpost.PostgresServer Whoever adds one starts it.
local Servers = {}
Servers.__index = Servers

---@param loop moonpost.Loop
---@param folder string Keeps their data from one start to the next.
---@return moonpost.Servers servers Not started yet; `rabbitmq.url` and `redis.url` are known already.
function Servers.new(loop, folder)
  return setmetatable({
    rabbitmq = RabbitMQ.new(loop, { folder = folder .. "/rabbitmq" }),
    redis = Redis.new(loop, { folder = folder .. "/redis" }),
  }, Servers)
end

---Returns once both take connections. If one fails, or another task calls `stop` meanwhile, neither is left running.
---@return moonpost.Servers?
---@return moonpost.Error?
function Servers:start()
  local started, err = self.redis:start()
  if started then
    started, err = self.rabbitmq:start()
  end
  if not started then
    self:stop()
    return nil, err
  end
  return self
end

function Servers:stop()
  self.rabbitmq:stop()
  self.redis:stop()
  if self.postgres then
    self.postgres:stop()
  end
end

---Ends them at once, for when their data is not wanted.
function Servers:kill()
  self.rabbitmq:kill()
  self.redis:kill()
  if self.postgres then
    self.postgres:kill()
  end
end

return Servers
