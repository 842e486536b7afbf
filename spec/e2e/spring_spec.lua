local support = require "spec.support"

local JARS = "/usr/share/java/amqp-client.jar:/usr/share/java/slf4j-api.jar:/usr/share/java/slf4j-nop.jar"
local CLIENTS = {
  amqplib = { "node", "spec/e2e/spring/peer.js" },
  ["the Java client"] = { "java", "-XX:TieredStopAtLevel=1", "-cp", JARS, "spec/e2e/spring/Peer.java" },
}

local APP = [[
  return {
    name = "$APP",
    routes = { reply = { exchange = "$APP" } },
    consumers = {
      email = {
        queue = "$APP.emailQueue",
        declare = false,
        handler = function(msg)
          local line = ("%s|%s|%s|%s"):format(msg.id, msg.data.kind, msg.data.name, msg.headers.__TypeId__)
          msg:write("RPUSH", "$APP:seen", line)
        end,
      },
    },
  }
]]

for name, command in pairs(CLIENTS) do
  describe("a Spring service, played by " .. name, function()
    local app, broker

    local function peer(...)
      local argv = table.move({ support.servers.amqp_url(), ... }, 1, 4, #command + 1, { table.unpack(command) })
      local result = support.run(argv, { env = { NODE_PATH = "build/interop/node_modules" } })
      assert.equal(0, result.status, result.stderr)
      return result.stdout
    end

    -- As Spring declares them: durable and classic.
    local function declare(queue, binding)
      broker:call("queue.declare", { queue = app:expand(queue), durable = true })
      broker:call("queue.bind", { queue = app:expand(queue), exchange = app.name, routing_key = binding })
    end

    before_each(function()
      app, broker = support.app(APP), support.amqp()
      broker:call("exchange.declare", { exchange = app.name, type = "topic", durable = true })
      declare("$APP.emailQueue", "email.topic.*")
    end)

    it("is understood: its ids, content types and gzip labels; a Java object fails with advice", function()
      local redis, worker = support.redis(), app:start()
      peer("publish", app.name, "email.topic.leave")
      local failure = support.eventually(function()
        return redis("LLEN", app.name .. ":seen") >= 6 and app:json("failed", "list", "--json")[1]
      end)
      assert.equal(0, worker:stop())
      assert.equal(0, (broker:depth(app.name .. ".emailQueue")))

      local seen = redis("LRANGE", app.name .. ":seen", 0, -1)
      table.sort(seen)
      assert.same({
        "gzip, UTF-8|gzip, UTF-8|张三|org.example.Email",
        "gzip:UTF-8|gzip:UTF-8|张三|org.example.Email",
        "gzip|gzip|张三|org.example.Email",
        "jackson|jackson|张三|org.example.Email",
        "own-id|with-id|张三|org.example.Email",
        "string|string|张三|org.example.Email",
      }, seen)
      assert.equal("java", failure.id)
      assert.matches("Java.*JSON", failure.error)
    end)

    it("understands what is sent to it", function()
      declare("$APP.listener", "reply")
      app:exec [[
        local headers = { __TypeId__ = "org.example.Email" }
        moonpost.send("reply", { name = "张三" }, { id = "a", headers = headers, wait = "confirm" })
      ]]
      assert.equal(
        'a|application/json|null|2|org.example.Email|{"name":"张三"}\n',
        peer("consume", app.name .. ".listener")
      )
    end)
  end)
end
