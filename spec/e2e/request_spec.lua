local support = require "spec.support"

it("answers a request from another process, also after the caller's link was cut", function()
  local app = support.app [[
    return {
      name = "$APP",
      routes = { quote = { exchange = "$APP" } },
      consumers = { quotes = { exchange = "$APP", bind = "quote", handler = function(msg)
        msg:reply { total = 3 * msg.data.count }
      end } },
    }
  ]]
  app:start()
  local proxy = support.proxy(app.env.MOONPOST_AMQP_URL)
  local script = app:script [[
    moonpost.log.info("first " .. moonpost.request("quote", { count = 2 }).total)
    repeat moonpost.sleep "20ms" until moonpost.redis.call("GET", "$APP:cut")
    local ok, reply
    repeat ok, reply = pcall(moonpost.request, "quote", { count = 5 }, { timeout = "2s" }) until ok
    moonpost.log.info("second " .. reply.total)
  ]]
  local caller = app:spawn("exec", script, { env = { MOONPOST_AMQP_URL = proxy.url } })
  caller:await "first 6"
  proxy:cut()
  proxy:restore()
  support.redis(app.env.MOONPOST_REDIS_URL)("SET", app.name .. ":cut", 1)
  caller:await "second 15"
  assert.equal(0, caller:wait())
end)
