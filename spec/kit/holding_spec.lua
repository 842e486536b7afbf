-- What a consumer does with the deliveries that it has in hand and cannot start.

local fleet = require "moonpost.operations.fleet"
local guard = require "moonpost.app.guard"
local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local function publish(t, count, message)
  for n = 1, count do
    local given = { exchange = "orders", routing_key = "order", id = n, data = { n = n } }
    for key, value in pairs(message or {}) do
      given[key] = value
    end
    t:publish(given)
  end
end

local function done(t, count)
  local found = 0
  for id = 1, count do
    found = found + (t:outcome("work", id).status == "done" and 1 or 0)
  end
  return found
end

local function pause(t, paused)
  t:run(function()
    fleet.pause(guard.scope().worker, "work", paused)
  end)
end

local function slow()
  moonpost.sleep "10s"
end

describe("under a delivery limit", function()
  it("an open breaker loses nothing, however long it stays open", function()
    local broken = true
    local t = shop.start(function()
      assert(not broken, "down")
    end, { breaker = { failures = 3, cooldown = "1100ms" }, retry = { "1s", "1s", "1s", "1s" } })
    t.broker:policy { ["delivery-limit"] = 0 }
    publish(t, 100)
    t:advance "20s"
    broken = false
    t:advance "10s"
    assert.equal(100, done(t, 100))
  end)

  it("pauses and reloads spend none of it", function()
    local t = shop.start(slow, { concurrency = 4 })
    t.broker:policy { ["delivery-limit"] = 0 }
    publish(t, 40)
    for prefetch = 10, 15 do
      t:advance "1s"
      pause(t, true)
      t:reload(shop.app(slow, { concurrency = 4, prefetch = prefetch }))
      pause(t, false)
    end
    t:advance "5m"
    assert.equal(40, done(t, 40))
  end)

  it("a clean stop spends none of it", function()
    local t = shop.start(slow, { concurrency = 4 }, { shutdown = "1s" })
    t.broker:policy { ["delivery-limit"] = 0 }
    publish(t, 20)
    for _ = 1, 3 do
      t:advance "1s"
      t.fleet:call(1, function(worker)
        worker:stop()
      end)
      t:crash()
    end
    t:advance "5m"
    assert.equal(20, done(t, 20))
  end)
end)

describe("a delivery that has not started", function()
  it("is not kept until the broker's ack timeout", function()
    local t = shop.start(function() end, { rate = { limit = 1, per = "5m" } })
    publish(t, 12)
    t:advance "29m"
    local copies = 0
    for _, published in ipairs(t.broker.published) do
      copies = copies + (published.routing_key == "shop.work" and 1 or 0)
    end
    assert.is_true(copies >= 6)
    t:advance "40m"
    assert.equal(12, done(t, 12))
  end)

  it("keeps its place through a pause when the consumer takes one at a time", function()
    local order = {}
    local t = shop.start(function(msg)
      order[#order + 1] = msg.data.n
      moonpost.sleep "3s"
    end, { concurrency = 1 })
    t.broker:policy { ["delivery-limit"] = 1 }
    publish(t, 5)
    for _ = 1, 2 do
      pause(t, true)
      t:advance "3s"
      pause(t, false)
    end
    t:advance "1m"
    assert.same({ 1, 2, 3, 4, 5 }, order)
  end)

  it("keeps the properties that a copy would lose", function()
    local users = {}
    local t = shop.start(function(msg)
      users[#users + 1] = msg.properties.user_id or "none"
      slow()
    end, { concurrency = 2 })
    publish(t, 4, { properties = { user_id = "guest" } })
    pause(t, true)
    t:advance "1m"
    pause(t, false)
    t:advance "1m"
    assert.same({ "guest", "guest", "guest", "guest" }, users)
  end)

  it("does not wait behind copies of one id whose handler hangs", function()
    local t = shop.start(function(msg)
      moonpost.sleep(msg.id == "hangs" and "25s" or "0s")
    end, { prefetch = 64 })
    publish(t, 100, { id = "hangs" })
    publish(t, 100)
    t:advance "1s"
    assert.same({ 100, "running" }, { done(t, 100), t:outcome("work", "hangs").status })
    t:advance "1m"
    assert.same({ "done", 1, 1 }, shop.outcome(t, "hangs"))
    assert.equal(99, t:outcome("work", "hangs").duplicates)
  end)
end)

describe("the prefetch", function()
  local function in_hand(t)
    return t.fleet.members[1].worker.parts.consumers:report().work.held
  end

  it("is a quarter of `limits.held` for large bodies", function()
    local t = shop.start(slow, nil, { limits = { held = "4MiB", body = "1MiB" } })
    publish(t, 40, { data = ("x"):rep(250000) })
    t:advance "1s"
    assert.is_true(in_hand(t) <= 5)
    t:advance "5m"
    assert.equal(40, done(t, 40))
  end)

  it("is not all taken while the worker holds `limits.held`, whatever `prefetch` says", function()
    local t = shop.start(slow, { prefetch = 100 }, { limits = { held = "1MiB" } })
    for n = 1, 20 do
      t:publish { exchange = "orders", routing_key = "order", id = n, body = ("x"):rep(300000) }
      t:drain()
    end
    assert.equal(4, in_hand(t))
    t:advance "5m"
    assert.equal(20, done(t, 20))
  end)

  it("grows while handlers are quick, and what they then cannot handle goes back", function()
    local pace = "1ms"
    local t = shop.start(function()
      moonpost.sleep(pace)
    end, { concurrency = 8 })
    publish(t, 3000)
    t:advance "250ms"
    local most = in_hand(t)
    pace = "20s"
    t:advance "10s"
    assert.is_true(most > 500)
    assert.is_true(in_hand(t) <= 40)
    pace = "0s"
    t:advance "1m"
    assert.equal("3000", t.redis:call("HGET", "{shop:0}:totals", "done:work"))
  end)

  it("leaves slow work to the other workers", function()
    local t = shop.launch { app = shop.app(slow, { concurrency = 4 }), workers = 4 }
    publish(t, 160)
    t:advance "101s"
    assert.equal(160, done(t, 160))
  end)
end)
