-- The Redis client behind `moonpost.redis`. It has connections of its own, so no user's command delays the ledger.

local Redis = require "moonpost.clients.redis"

return {
  ---@param worker moonpost.Worker
  ---@return moonpost.Redis
  open = function(worker)
    return Redis.new(worker.loop, worker.log, worker.redis_endpoints, "redis.call")
  end,
}
