local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local outcome = shop.outcome

local function count(msg)
  msg:write("INCR", "count")
end

describe("an outage", function()
  it("of Redis holds a delivery, and refuses a send in time", function()
    local t = shop.start(count, { retry = {} })
    t:down "redis"
    t:publish { exchange = "orders", routing_key = "order", id = "a" }
    assert.equal("unavailable", select(2, pcall(t.send, t, "order", {})).code)
    t:advance "24h"
    assert.same({ "pending", 0, 0 }, outcome(t, "a"))
    t:up "redis"
    t:advance "10s"
    assert.same({ "done", 1, 1 }, outcome(t, "a"))
    assert.equal("1", t.redis:call("GET", "count"))
  end)

  for _, condition in ipairs { "down", "loading", "replica", "full" } do
    it(("costs no attempt when a handler meets a Redis that is %s"):format(condition), function()
      local t = shop.start(function(msg)
        moonpost.sleep "1s"
        moonpost.redis.call("SET", "seen", 1)
        count(msg)
      end, { retry = {} })
      local id = t:send("order", {})
      t:drain()
      if condition == "down" then
        t:down "redis"
      else
        t.redis.condition = condition
      end
      t:advance "10m"
      assert.is_nil(t.redis:call("GET", "count"))
      t.redis.condition = nil
      t:up "redis"
      t:advance "1m"
      assert.same({ "done", 1 }, { table.unpack(outcome(t, id), 1, 2) })
      assert.same({ "1", {} }, { t.redis:call("GET", "count"), t:failed() })
    end)
  end

  it("of the broker leaves sends in the outbox, at no cost to their retries", function()
    local t = shop.start(count)
    t:down "rabbitmq"
    local id = t:send("order", {})
    t:advance "24h"
    assert.same({ "pending", {} }, { outcome(t, id)[1], t:sent "order" })
    t:up "rabbitmq"
    t:advance "10s"
    assert.same({ "done", 1, 1 }, outcome(t, id))
  end)

  it("of the broker during a handler leads to one commit, and no stale ack", function()
    local t = shop.start(function(msg)
      moonpost.sleep "20s"
      count(msg)
    end)
    local id = t:send("order", {})
    t:advance "1s"
    t:down "rabbitmq"
    t:up "rabbitmq"
    t:advance "1m"
    assert.same({ "done", 1, 1 }, outcome(t, id))
    assert.same({ "1", 0, 0 }, { t.redis:call("GET", "count"), t.broker:depth "shop.work" })
    for _, entry in ipairs(t.logs) do
      assert.not_matches("delivery tag", entry.message)
    end
  end)

  it("by a broker's alarm stops neither acks nor sends", function()
    local t = shop.start(count)
    t.broker:block()
    local id = t:send("order", {})
    t:publish { exchange = "orders", routing_key = "order" }
    t:advance "1h"
    assert.same(
      { "pending", "1", 0, 0 },
      { outcome(t, id)[1], t.redis:call("GET", "count"), t.broker:depth "shop.work" }
    )
    t.broker:unblock()
    t:advance "10s"
    assert.same({ "done", {} }, { outcome(t, id)[1], t:failed() })
  end)

  it("by links that go silent is noticed and mended", function()
    local t = shop.start(count)
    for _, link in ipairs(t.fleet.members[1].machine.links) do
      link:silence()
    end
    local id = t:send("order", {})
    t:advance "2m"
    assert.same({ "done", 1, 1 }, outcome(t, id))
  end)
end)

describe("a crash", function()
  local function charging(once)
    local keys = {}
    local t = shop.start(function(msg)
      msg:step("charge", function(key)
        keys[#keys + 1] = key
      end, { once = once })
      count(msg)
      msg:send("done", {})
    end, { retry = {} })
    return t, keys
  end

  for _, case in ipairs {
    { { step = "charge", at = "before" }, charges = 1, runs = 2 },
    { { step = "charge" }, charges = 2, runs = 2 },
    { { step = "charge", at = "after" }, charges = 1, runs = 2 },
    { { at = "before" }, charges = 1, runs = 2 },
    { { consumer = "work" }, charges = 1, runs = 2 },
    { { at = "after" }, charges = 1, runs = 1 },
  } do
    local place = case[1]
    it(("at %s, %s, leads to one commit"):format(place.step or "the handler", place.at or "unrecorded"), function()
      local t, keys = charging()
      t:crash(place)
      local id = t:send("order", {})
      t:advance "1m"
      assert.same({ "done", 1, case.runs }, outcome(t, id))
      assert.same({ case.charges, keys[1] }, { #keys, keys[#keys] })
      assert.same({ "1", 1 }, { t.redis:call("GET", "count"), #t:sent "done" })
    end)
  end

  it("in a once step stops the message until someone says what happened", function()
    local t, keys = charging(true)
    t:crash { consumer = "work", step = "charge" }
    local id = t:send("order", {})
    t:advance "1h"
    assert.equal("charge", t:failed()[1].uncertain)
    assert.error_matches(function()
      t:replay("work", id)
    end, "is uncertain")
    t:replay("work", id, { step = "happened" })
    t:drain()
    assert.same({ "done", 1 }, { outcome(t, id)[1], #keys })
  end)

  it("on every run sets its message aside, and spares the neighbours", function()
    local t = shop.start(function(msg)
      moonpost.sleep "1s"
      if msg.id == "poison" then
        msg:step("explode", tostring)
      end
      moonpost.sleep "1s"
      count(msg)
    end)
    t:crash { step = "explode", times = 100 }
    for _, id in ipairs { "a", "poison", "b" } do
      t:send("order", {}, { id = id })
    end
    t:advance "1h"
    local failed = t:failed()
    assert.same({ 1, "poison", "2" }, { #failed, failed[1].id, t.redis:call("GET", "count") })
    assert.matches("died or stalled 5 times", failed[1].error)
  end)

  it("loses the worker's state, and no message that it had accepted", function()
    local t = shop.start(count)
    t.state.mark = true
    t:down "rabbitmq"
    local id = t:send("order", {})
    t:crash()
    t:up "rabbitmq"
    t:advance "10s"
    assert.same({ "done" }, { outcome(t, id)[1], t.state.mark })
  end)
end)

describe("a pause past the lease", function()
  it("leads to two runs and one commit", function()
    local app = shop.app(function(msg)
      moonpost.sleep "2s"
      count(msg)
    end, { timeout = "5m" })
    local t = shop.launch { app = app, workers = 2 }
    local id = t:send("order", {})
    t:drain()
    local members = t.fleet.members
    local holder = members[members[1].worker.shares.running == 1 and 1 or 2].machine
    holder:pause()
    t:advance "1m"
    assert.same({ "done", 1, 2 }, outcome(t, id))
    holder:resume()
    t:advance "1m"
    assert.same({ "1", 1 }, { t.redis:call("GET", "count"), t:outcome("work", id).duplicates })
  end)
end)
