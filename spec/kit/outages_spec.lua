local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local MIB = 1024 * 1024

describe("the error of a handler's script", function()
  for _, words in ipairs { "BUSY later", "OOM no stock", "READONLY account", "LIMIT 5 user:42", "MOVED 5 shelf:42" } do
    it(("is a plain one although it reads %q"):format(words), function()
      local t = shop.start(function()
        moonpost.redis.call("EVAL", "redis.call('INCR', KEYS[1]) return redis.error_reply(ARGV[1])", 1, "runs", words)
      end, { retry = {} })
      local id = t:send("order", {})
      t:drain()
      assert.same({ "failed", 1, 1 }, shop.outcome(t, id))
      assert.equal("1", t.redis:call("GET", "runs"))
      assert.matches(words, t:failed()[1].error, 1, true)
    end)
  end

  for _, condition in ipairs { "loading", "replica", "full" } do
    it(("is an outage when Redis is %s"):format(condition), function()
      local t = shop.start(function()
        moonpost.redis.call "PING"
        moonpost.sleep "1s"
        moonpost.redis.call("EVAL", "return redis.call('INCR', KEYS[1])", 1, "runs")
      end, { retry = {} })
      local id = t:send("order", {})
      t:drain()
      t.redis.condition = condition
      t:advance "5m"
      t.redis.condition = nil
      t:advance "1m"
      assert.same({ "done", "1" }, { shop.outcome(t, id)[1], t.redis:call("GET", "runs") })
    end)
  end
end)

describe("a send that is larger than Redis's memory", function()
  it("fails alone and by name", function()
    local t = shop.start(function() end)
    t.redis.maxmemory = 2 * MIB
    local results = {}
    t:run(function()
      for index, size in ipairs { 1, 3 * MIB, 1 } do
        moonpost.spawn(function()
          results[index] = select(2, pcall(moonpost.send, "order", ("x"):rep(size), { id = "m" .. index }))
        end)
      end
    end)
    t:advance "1s"
    assert.same({ "m1", "too_large", "m3" }, { results[1], results[2].code, results[3] })
    assert.matches("3.0 MiB is too large.*raise `maxmemory`, now 2 MiB", results[2].message)
  end)
end)

describe("a failure notice that is larger than Redis's memory", function()
  it("holds up no other, and is stored once there is room", function()
    local t = shop.start(function(msg)
      msg:reject "no"
    end)
    t.redis.maxmemory = 2 * MIB
    t:publish { exchange = "orders", routing_key = "order", id = "large", body = ("x"):rep(3 * MIB) }
    t:publish { exchange = "orders", routing_key = "order", id = "beside" }
    t:advance "1s"
    t:publish { exchange = "orders", routing_key = "order", id = "later" }
    t:advance "1s"
    assert.equal(2, #t:failed())
    t.redis.maxmemory = nil
    t:advance "1m"
    assert.equal(3, #t:failed())
  end)
end)

describe("a parked retry that is larger than Redis's memory", function()
  it("holds up no other, and comes back once there is room", function()
    local t = shop.start(function(msg)
      if msg.attempt == 1 then
        msg:retry "7s"
      end
    end)
    t.redis.maxmemory = 2 * MIB
    t:publish { exchange = "orders", routing_key = "order", id = "large", body = ("x"):rep(3 * MIB) }
    t:publish { exchange = "orders", routing_key = "order", id = "small" }
    t:advance "10s"
    assert.equal("done", shop.outcome(t, "small")[1])
    t.redis.maxmemory = nil
    t:advance "1m"
    assert.equal("done", shop.outcome(t, "large")[1])
  end)
end)

describe("a Redis in protected mode", function()
  it("is reported in its own words", function()
    local t = shop.start(function() end)
    t:down "redis"
    t.redis.condition = "protected"
    t:up "redis"
    local _, err = pcall(t.send, t, "order", {})
    assert.equal("refused", err.code)
    assert.matches("DENIED Redis is running in protected mode.*give it a password", err.message)
  end)
end)

describe("a once step whose request gets", function()
  for _, case in ipairs { { "POST", 502, 1 }, { "POST", 504, 1 }, { "POST", 500, 3 }, { "GET", 502, 3 } } do
    local method, status, requests = table.unpack(case)
    it(("status %d for a %s makes it %d times"):format(status, method, requests), function()
      local made = 0
      local t = shop.start(function(msg)
        msg:step("charge", function()
          made = made + 1
          moonpost.http.request { method = method, url = "https://pay.test/" }
        end, { once = true })
      end)
      t.http:stub(method, "https://pay.test/", { status = status })
      t:send("order", {})
      t:advance "1h"
      assert.same({ requests, requests == 1 and "charge" or nil }, { made, t:failed()[1].uncertain })
    end)
  end
end)

describe("a handler's publish", function()
  it("waits out an outage of the broker, and raises for a missing exchange", function()
    local t = shop.start(function() end)
    t:down "rabbitmq"
    local published
    t:run(function()
      moonpost.spawn(function()
        published = pcall(moonpost.amqp.publish, { exchange = "orders", routing_key = "order" })
      end)
    end)
    t:advance "1s"
    t:up "rabbitmq"
    t:advance "10s"
    assert.is_true(published)
    local _, err = pcall(t.run, t, function()
      moonpost.amqp.publish { exchange = "missing" }
    end)
    assert.matches("RabbitMQ refused the message: NOT_FOUND", tostring(err))
  end)
end)
