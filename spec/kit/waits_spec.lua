-- `msg:sleep` and `msg:wait`, and their races, on the virtual clock.

local moonpost = require "moonpost"
local saga = require "spec.kit.saga"
local shop = require "spec.kit.shop"

local log, order, status = saga.log, saga.order, saga.status

local function checkout(msg)
  local id = msg.data.order
  msg:step("reserve", function()
    moonpost.redis.call("RPUSH", "log", "reserved")
  end)
  msg:write("RPUSH", "log", "asked")
  local paid = msg:wait("payment", { event = "paid", key = id, timeout = "30m" })
  msg:write("RPUSH", "log", paid and "paid:" .. paid.data.amount or "unpaid")
end

local function pay(t, id, amount, event_id)
  t:send("paid", { order = id, amount = amount or 5 }, { id = event_id })
  t:drain()
end

local function only_done_marks(t)
  t:advance "25h"
  assert.same({}, saga.leftovers(t))
  assert.same({}, t:failed())
end

describe("msg:sleep", function()
  local function sleeper(msg)
    msg:write("RPUSH", "log", "before")
    msg:sleep("rest", msg.data.at and { at = msg.data.at } or "30d")
    msg:write("RPUSH", "log", "after")
  end

  it("commits what was staged, holds nothing in the broker, and goes on at its time", function()
    local t = shop.start(sleeper)
    order(t, "A")
    assert.same({ name = "rest", kind = "sleep", ends_in = 30 * 86400 }, t:outcome("work", "A").wait)
    assert.same({ 0, 0 }, { t.broker:depth "shop.work" })
    t:advance(30 * 86400 - 1 .. "s")
    assert.same({ "waiting", "before" }, { status(t, "A"), log(t) })
    t:advance "2s"
    assert.same({ { "done", 1, 2 }, "before after" }, { shop.outcome(t, "A"), log(t) })
    only_done_marks(t)
  end)

  it("takes a time, and one in the past ends at once", function()
    local t = shop.start(sleeper)
    t:send("order", { at = t:time() + 100 }, { id = "A" })
    t:send("order", { at = t:time() - 100 }, { id = "B" })
    t:advance "99s"
    assert.same({ "waiting", "done" }, { status(t, "A"), status(t, "B") })
    t:advance "2s"
    assert.equal("done", status(t, "A"))
  end)

  it("starts nothing for a duplicate, also after the dedupe window", function()
    local t = shop.start(sleeper, { dedupe = "1h" })
    order(t, "A")
    order(t, "A")
    t:advance "5d"
    order(t, "A")
    t:advance "26d"
    assert.same({ "before after", 2 }, { log(t), t:outcome("work", "A").duplicates })
  end)

  it("gives each stretch between waits the whole retry list", function()
    local t = shop.start(function(msg)
      for _, name in ipairs { "one", "two" } do
        msg:step(name, function()
          assert(msg.attempt == 3, "not yet")
        end)
        msg:sleep("after " .. name, "1h")
      end
    end)
    order(t, "A")
    t:advance "3h"
    assert.same({ "done", 1, 7 }, shop.outcome(t, "A"))
    only_done_marks(t)
  end)

  it("gives a staged send the same id on every run, and sends it once", function()
    local ids = {}
    local t = shop.start(function(msg)
      ids[#ids + 1] = msg:send("done", {})
      msg:sleep("rest", "1m")
      assert.not_equal(ids[1], msg:send("done", {}))
    end)
    order(t, "A")
    t:advance "2m"
    assert.same({ ids[1], ids[1] }, { ids[2], t:sent("done")[1].id })
    assert.equal(2, #t:sent "done")
  end)

  it("keeps a message without an id through a crash", function()
    local t = shop.start(sleeper)
    t:crash { wait = "rest", at = "after" }
    t:publish { exchange = "orders", routing_key = "order", data = {} }
    t:advance "31d"
    assert.equal("before after", log(t))
    only_done_marks(t)
  end)

  it("keeps an ordered key while it waits, and lets other keys go on", function()
    local t = shop.start(function(msg)
      if msg.id == "A1" then
        msg:sleep("rest", "3d")
      end
      msg:write("RPUSH", "log", msg.id)
    end, { ordered = true })
    for _, id in ipairs { "A1", "A2", "B1" } do
      order(t, id, { key = id:sub(1, 1) })
    end
    t:advance(3 * 86400 - 10 .. "s")
    assert.same({ "B1", "waiting", "parked" }, { log(t), status(t, "A1"), status(t, "A2") })
    t:advance "20s"
    assert.equal("B1 A1 A2", log(t))
    only_done_marks(t)
  end)

  it("counts as received under check delivery", function()
    local app = shop.app(sleeper)
    app.routes.order.delivery, app.routes.order.expect = "check", { "shop.work" }
    local t = shop.launch { app = app }
    order(t, "A")
    t:advance "2d"
    assert.same({ 1, {}, 0 }, { #t:sent "order", t:failed(), t:outcome("work", "A").duplicates })
  end)

  it("fails for good after a wait, and goes on from there when it is replayed", function()
    local broken = true
    local t = shop.start(function(msg)
      sleeper(msg)
      assert(not broken, "broken")
    end)
    order(t, "A")
    t:advance "31d"
    assert.same({ "failed", 3, 4 }, shop.outcome(t, "A"))
    broken = false
    t:replay("work", "A")
    t:drain()
    assert.same({ "done", "before after" }, { status(t, "A"), log(t) })
    only_done_marks(t)
  end)

  it("leaves nothing when its failure is discarded", function()
    local t = shop.start(function(msg)
      msg:sleep("rest", "1s")
      msg:reject "no"
    end)
    order(t, "A")
    t:advance "5s"
    t:discard("work", "A")
    only_done_marks(t)
  end)
end)

describe("msg:wait", function()
  for _, partitions in ipairs { 1, 8 } do
    it(("returns the event of its key (%d partitions)"):format(partitions), function()
      local t = shop.launch { app = saga.app(checkout, nil, { partitions = partitions }), workers = 2 }
      for index = 1, 10 do
        order(t, "O" .. index)
      end
      local wanted = { name = "payment", kind = "wait", events = { "paid" }, key = "O3", ends_in = 1800 }
      assert.same(wanted, t:outcome("work", "O3").wait)
      for index = 1, 9 do
        pay(t, "O" .. index, index)
        t:advance "3s"
        assert.same({ "done", "waiting" }, { status(t, "O" .. index), status(t, "O" .. index + 1) })
      end
      t:advance "31m"
      assert.matches("asked paid:1 paid:2 .* paid:9 unpaid$", log(t))
      only_done_marks(t)
    end)
  end

  it("counts an event that came before it, but not one older than `keep`", function()
    local t = saga.start(checkout)
    pay(t, "A", 1)
    t:advance "2h"
    pay(t, "B", 2)
    t:advance "23h"
    order(t, "A")
    order(t, "B")
    assert.same({ "waiting", "done" }, { status(t, "A"), status(t, "B") })
    assert.equal("reserved asked reserved asked paid:2", log(t))
  end)

  it("gets an event that comes while it is being parked", function()
    local t = saga.start(function(msg)
      msg:send("paid", { order = "A", amount = 3 })
      checkout(msg)
    end)
    order(t, "A")
    assert.equal("reserved asked paid:3", log(t))
  end)

  it("decides once between an event and the timeout that come together", function()
    for offset = -2, 2 do
      local t = saga.start(checkout)
      order(t, "A")
      t:advance(1800000 + offset * 10 .. "ms")
      pay(t, "A")
      t:advance "1m"
      assert.equal(offset < 0 and "reserved asked paid:5" or "reserved asked unpaid", log(t))
      only_done_marks(t)
    end
  end)

  it("does not time out while its event is in a backlog", function()
    local t = saga.start(checkout)
    order(t, "A")
    t:down "redis"
    t:publish { exchange = "payments", routing_key = "paid", id = "p", data = { order = "A", amount = 7 } }
    t:advance "2h"
    t:up "redis"
    t:advance "1m"
    assert.equal("reserved asked paid:7", log(t))
  end)

  it("takes each event once and oldest first, whatever comes twice or after the end", function()
    local t = saga.start(function(msg)
      for index = 1, 3 do
        local paid = msg:wait("part " .. index, { event = "paid", key = "A", timeout = "1h" })
        msg:write("RPUSH", "log", paid and paid.id or "none")
      end
    end)
    pay(t, "A", 1, "first")
    pay(t, "A", 1, "first")
    order(t, "A")
    pay(t, "A", 1, "first")
    pay(t, "A", 2, "second")
    t:advance "2h"
    pay(t, "A", 3, "late")
    assert.equal("first second none", log(t))
    only_done_marks(t)
  end)

  it("answers every message that asks for the key, past one page of them", function()
    local t = saga.start(function(msg)
      msg:wait("go", { event = "paid", key = "all" })
      msg:write("INCR", "woken")
    end)
    for index = 1, 230 do
      t:send("order", { order = index })
    end
    t:advance "1000d"
    pay(t, "all")
    assert.equal("230", t.redis:call("GET", "woken"))
    only_done_marks(t)
  end)

  it("takes the first of several events, with its name, id and headers", function()
    local got
    local t = saga.start(function(msg)
      got = msg:wait("end", { event = { "paid", "cancelled" }, key = 7 })
    end)
    t:send("cancelled", { order = 7 }, { id = "c", headers = { by = "phone" } })
    pay(t, "7")
    order(t, "A")
    assert.same({ "cancelled", "c", "phone", { order = 7 } }, { got.name, got.id, got.headers.by, got.data })
  end)

  for _, crash in ipairs {
    { wait = "payment", at = "unrecorded" },
    { wait = "payment", at = "after" },
    { at = "before", woken = true },
    { at = "unrecorded", woken = true },
    { at = "after", woken = true },
  } do
    it(("commits each stretch once if the worker dies at %s: %s"):format(crash.wait or "the wake", crash.at), function()
      local t = saga.start(checkout)
      if crash.woken then
        order(t, "A")
      end
      t:crash { consumer = "work", wait = crash.wait, at = crash.at }
      if not crash.woken then
        order(t, "A")
      end
      pay(t, "A")
      t:advance "3m"
      assert.same({ "done", "reserved asked paid:5" }, { status(t, "A"), log(t) })
      only_done_marks(t)
    end)
  end

  it("forgets a waiter that was noted after its wait had ended, and no other", function()
    local t = saga.start(checkout)
    local waiters = "{shop:0}:waiters:work"
    order(t, "A")
    local late = t.redis:call("ZRANGE", waiters, 0, -1)[1]
    t:advance "31m"
    t.redis:call("ZADD", waiters, 0, late)
    order(t, "B")
    t:advance "10m"
    t:advance "2s"
    assert.same({ 1 }, { t.redis:call("ZCARD", waiters), t.redis:call("ZSCORE", waiters, late) or nil })
    pay(t, "B")
    assert.equal("done", status(t, "B"))
  end)

  it("fails an event alone that has no key, or is one too many for its key", function()
    local t = saga.start(checkout)
    t:publish { exchange = "payments", routing_key = "paid", id = "bad", body = "not JSON" }
    for _ = 1, 1001 do
      t:send("paid", { order = "A", amount = 1 })
    end
    order(t, "A")
    t:advance "1m"
    local failed = t:failed { consumer = "work.events" }
    assert.same({ 2, "bad", "done" }, { #failed, failed[1].id, status(t, "A") })
    assert.matches('key "A" has 1000 events', failed[2].error)
  end)

  it("names an event that the consumer does not await", function()
    local t = saga.start(function(msg)
      msg:wait("payment", { event = "payd", key = 1 })
    end)
    order(t, "A")
    assert.matches('"payd" is not among.*paid', t:outcome("work", "A").error)
  end)
end)

describe("a wait", function()
  it("ends the run under pcall too", function()
    local t = shop.start(function(msg)
      pcall(msg.sleep, msg, "rest", "1h")
      moonpost.redis.call("RPUSH", "log", "passed")
    end)
    order(t, "A")
    assert.same({ "waiting", "" }, { status(t, "A"), log(t) })
    t:advance "61m"
    assert.same({ "done", "passed" }, { status(t, "A"), log(t) })
  end)

  for place, call in pairs {
    ["a step"] = function(msg, fn)
      msg:step("outer", fn)
    end,
    ["msg:transaction"] = function(msg, fn)
      msg:transaction("outer", fn)
    end,
    ["a spawned task"] = function(_, fn)
      moonpost.spawn(fn):join()
    end,
  } do
    it("is refused by name inside " .. place, function()
      local app = shop.app(function(msg)
        call(msg, function()
          msg:sleep("rest", "1h")
        end)
      end)
      local t = shop.launch { app = app, env = { MOONPOST_SQL_URL = "postgres://db/shop" } }
      order(t, "A")
      t:advance "5m"
      assert.matches("msg:sleep cannot be called inside " .. place, t:failed()[1].error)
    end)
  end

  it("is refused by name in a batch handler", function()
    local t = shop.start(function(msgs)
      msgs[1]:sleep("rest", "1h")
    end, { batch = { size = 2, wait = "1s" } })
    order(t, "A")
    t:advance "5m"
    assert.matches("cannot be called inside a batch handler", t:failed()[1].error)
  end)

  it("fails its message alone past 1,000 steps and waits, or 8 MiB", function()
    local t = shop.start(function(msg)
      for index = 1, msg.data.steps do
        msg:step("step " .. index, function()
          return ("x"):rep(msg.data.bytes)
        end)
      end
      msg:sleep("rest", "1s")
    end)
    t:send("order", { steps = 999, bytes = 1 }, { id = "most" })
    t:send("order", { steps = 1000, bytes = 1 }, { id = "many" })
    t:send("order", { steps = 130, bytes = 65000 }, { id = "large" })
    t:advance "5s"
    assert.same({ "done", "failed", "failed" }, { status(t, "most"), status(t, "many"), status(t, "large") })
    assert.matches("at most 1000 steps and waits", t:outcome("work", "many").error)
    assert.matches("limit of 8 MiB", t:outcome("work", "large").error)
  end)
end)

describe("a reload while messages wait", function()
  local function version(before, wait)
    return saga.app(function(msg)
      for _, name in ipairs(before) do
        msg:step(name, function()
          moonpost.redis.call("RPUSH", "log", name)
        end)
      end
      msg:wait(wait, { event = "paid", key = msg.data.order })
      msg:write("RPUSH", "log", "end")
    end)
  end

  it("may add and drop steps", function()
    local t = shop.launch { app = version({ "kept", "dropped" }, "payment") }
    order(t, "A")
    t:reload(version({ "added", "kept" }, "payment"))
    pay(t, "A")
    assert.equal("kept dropped added end", log(t))
  end)

  it("fails a message by name whose wait was renamed, until the name is back", function()
    local t = shop.launch { app = version({}, "payment") }
    order(t, "A")
    t:reload(version({}, "money"))
    pay(t, "A")
    assert.matches('no longer passes wait "payment"', t:failed()[1].error)
    t:reload(version({}, "payment"))
    t:replay("work", "A")
    t:drain()
    assert.equal("end", log(t))
    only_done_marks(t)
  end)
end)
