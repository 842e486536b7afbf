-- The dashboard while each server is full, blocked, frozen and stopped in turn. What it must show is in outages.mjs.

local admin = require "spec.support.admin"
local browse = require "spec.e2e.dashboard.browse"
local support = require "spec.support"

local EXTEND = [[
return function(app)
  app.shutdown, app.routes.slow = "100ms", { exchange = "$APP" }
  app.consumers.export = {
    exchange = "$APP", bind = "slow", concurrency = 3, prefetch = 50, timeout = "10m",
    handler = function() require("moonpost").sleep "9m" end,
  }
  return app
end
]]

describe("the dashboard", function()
  it("names each outage, and shows no false figure", function()
    local redis, rabbitmq = support.servers.redis(), support.servers.rabbitmq()
    local app = admin.app({ MOONPOST_REDIS_URL = redis.url, MOONPOST_AMQP_URL = rabbitmq.url }, EXTEND)
    local workers = { app:start("--roles", "consumer,failed"), app:start("--roles", "consumer,failed") }
    app:ok("send", "order.created", { input = '{"trouble":"wait"}\n{"trouble":"no"}\n{}\n{}\n' })
    app:ok("send", "order.created", "{}", "--delay", "1s")
    app:ok("send", "slow", { input = ("{}\n"):rep(120) })

    local function tell_redis(...)
      local command = { ... }
      return function()
        support.redis(redis.url)(table.unpack(command))
      end
    end
    local function method(server, name, ...)
      local words = { ... }
      return function()
        local _, err = server[name](server, table.unpack(words))
        assert.is_nil(err)
      end
    end
    browse("outages", app, workers, {
      ["fill Redis"] = tell_redis("CONFIG", "SET", "maxmemory", "1000"),
      ["empty Redis"] = tell_redis("CONFIG", "SET", "maxmemory", "0"),
      ["block Redis"] = tell_redis("CONFIG", "SET", "min-replicas-to-write", "1"),
      ["unblock Redis"] = tell_redis("CONFIG", "SET", "min-replicas-to-write", "0"),
      ["freeze Redis"] = method(redis, "signal", "STOP"),
      ["thaw Redis"] = method(redis, "signal", "CONT"),
      ["stop Redis"] = method(redis, "stop"),
      ["start Redis"] = method(redis, "start"),
      ["fill RabbitMQ"] = method(rabbitmq, "ctl", "set_vm_memory_high_watermark", "0.0001"),
      ["empty RabbitMQ"] = method(rabbitmq, "ctl", "set_vm_memory_high_watermark", "0.4"),
      ["freeze RabbitMQ"] = method(rabbitmq, "signal", "STOP"),
      ["stop RabbitMQ"] = method(rabbitmq, "kill"),
      ["stop the workers"] = function()
        workers[1]:signal "KILL"
        workers[2]:signal "KILL"
      end,
    })
  end)
end)
