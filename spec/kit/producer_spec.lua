local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local outcome = shop.outcome

local function nothing() end

describe("a producer", function()
  it("holds a send until its delay or its time, also through a crash", function()
    local t = shop.start(nothing)
    local soon, late = t:send("order", {}, { delay = "5s" }), t:send("order", {}, { at = t:time() + 7200 })
    t:advance "4s"
    assert.equal("pending", outcome(t, soon)[1])
    t:advance "1s"
    assert.equal("done", outcome(t, soon)[1])
    t:crash()
    t:advance "119m"
    assert.equal("pending", outcome(t, late)[1])
    t:advance "1m"
    assert.equal("done", outcome(t, late)[1])
  end)

  it("cancels a delayed send, staged or not, until it is on its way", function()
    local t = shop.start(function(msg)
      msg:send("done", {}, { id = "staged", delay = "1h" })
    end)
    local function cancel(id)
      return t:run(function()
        return moonpost.cancel("done", id)
      end)
    end
    t:send("order", {})
    t:send("done", {}, { id = "plain", delay = "1h" })
    t:send("done", {}, { id = "kept", delay = "1h" })
    assert.same({ true, true, false }, { cancel "staged", cancel "plain", cancel "plain" })
    t:advance "24h"
    assert.same({ 1, "kept", false }, { #t:sent "done", t:sent("done")[1].id, cancel "kept" })
  end)

  for _, fate in ipairs { "nack", "return" } do
    it(("stores a send that meets a %s four times, and replays it"):format(fate), function()
      local t, tries = shop.start(nothing), 0
      function t.broker.fate(message)
        tries = tries + (message.routing_key == "order" and 1 or 0)
        return message.routing_key == "order" and tries <= 4 and fate or nil
      end
      local id = t:send("order", { n = 1 })
      t:advance "1h"
      local failure = t:failed()[1]
      assert.same({ 4, "publish", "order", { n = 1 } }, { tries, failure.stage, failure.route, failure.data })
      t:replay("order", id)
      t:drain()
      assert.same({ "done", {} }, { outcome(t, id)[1], t:failed() })
    end)
  end

  it("puts back a queue that an operator has deleted, and delivers", function()
    local t = shop.start(nothing)
    t.broker:delete_queue "shop.work"
    local id = t:send("order", {})
    t:advance "1m"
    assert.same({ "done", 1, 1 }, outcome(t, id))
  end)

  it("with check delivery sends again what was purged", function()
    local app = shop.app(nothing, nil, { routes = { order = { exchange = "orders", delivery = "check" } } })
    local t = shop.launch { app = app, roles = { "producer", "checker", "failed" } }
    local id = t:send("order", {})
    assert.equal(1, t.broker:queue("shop.work"):purge())
    local consumer = shop.launch { app = app, roles = { "consumer" }, beside = t }
    t:advance "4m"
    assert.equal("pending", outcome(consumer, id)[1])
    t:advance "24h"
    assert.same({ "done", 1, 1 }, outcome(consumer, id))
    assert.same({ 2, {} }, { #t:sent "order", t:failed() })
  end)
end)

describe("a timer", function()
  it("ticks once for all workers", function()
    local ticks = { every = 0, cron = 0 }
    local function tick(timer)
      ticks[timer.name] = ticks[timer.name] + 1
    end
    local timers = { every = { every = "10m", handler = tick }, cron = { cron = "0 * * * *", handler = tick } }
    local t = shop.launch { app = shop.app(nothing, nil, { timers = timers }), workers = 2 }
    t:advance "2h"
    assert.same({ every = 12, cron = 2 }, ticks)
  end)

  it("leaves the world quiet between its ticks", function()
    local t, commands = shop.start(nothing, nil, { timers = { daily = { cron = "0 0 * * *", handler = nothing } } }), 0
    function t.redis.monitor()
      commands = commands + 1
    end
    t:advance "23h"
    assert.is_true(commands < 1000, commands .. " commands")
  end)
end)
