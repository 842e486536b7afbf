-- An attempt is charged only for its own fault, and its effects are found again.

local Claims = require "moonpost.ledger.claims"
local identity = require "moonpost.message.identity"
local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local function logged(t, words)
  local count = 0
  for _, entry in ipairs(t.logs) do
    count = count + (entry.message:find(words, 1, true) and 1 or 0)
  end
  return count
end

describe("a message without an id", function()
  local function charging(keys, after)
    return function(msg)
      msg:step("charge", function(key)
        keys[#keys + 1] = key
      end)
      moonpost.sleep(after or "0s")
      msg:write("INCR", "charged")
    end
  end
  local NAMELESS = { exchange = "orders", routing_key = "order", data = {} }

  for at, runs in pairs { before = 1, unrecorded = 2, after = 1 } do
    it(("keeps its step's key through a crash at %q"):format(at), function()
      local keys = {}
      local t = shop.start(charging(keys))
      t:crash { step = "charge", at = at }
      t:publish(NAMELESS)
      t:advance "1m"
      assert.same({ runs, keys[1], "1" }, { #keys, keys[#keys], t.redis:call("GET", "charged") })
      assert.same({}, t.redis:call("KEYS", "*:claims:*"))
    end)
  end

  it("keeps its step through a stop that cuts its handler off", function()
    local keys = {}
    local t = shop.start(charging(keys, "20s"), nil, { shutdown = "1s" })
    t:publish(NAMELESS)
    t:advance "1s"
    t.fleet:call(1, function(worker)
      worker:stop()
    end)
    t:crash()
    t:advance "2m"
    assert.same({ 1, "1" }, { #keys, t.redis:call("GET", "charged") })
  end)

  it("runs once, leaves no copy behind, and only the first is logged", function()
    local runs = 0
    local t = shop.start(function(msg)
      runs = runs + 1
      charging {}(msg)
    end)
    t:publish(NAMELESS)
    t:publish(NAMELESS)
    t:drain()
    assert.same({}, t.redis:call("KEYS", "*:outbox*"))
    t:advance "1m"
    assert.same({ 2, "2", 1 }, { runs, t.redis:call("GET", "charged"), logged(t, "came without an id") })
  end)

  it("is rejected by `require_id`, and runs when it is replayed", function()
    local t = shop.start(charging {}, { require_id = true })
    t:publish(NAMELESS)
    t:drain()
    local failure = t:failed()[1]
    assert.matches("has no id", failure.error)
    assert.is_nil(t.redis:call("GET", "charged"))
    t:replay("work", failure.id)
    t:drain()
    assert.equal("1", t.redis:call("GET", "charged"))
  end)

  for name, interrupt in pairs {
    ["a crash"] = function(t)
      t:crash()
    end,
    ["a reload to another queue"] = function(t, app)
      app.consumers.work.queue = "moved"
      t:reload(app)
    end,
  } do
    it("is rejected by `require_id` also when it comes back after " .. name, function()
      local app = shop.app(function()
        moonpost.sleep "5s"
      end, { require_id = true, concurrency = 2 })
      local t = shop.launch { app = app }
      t:send("order", {})
      t:send("order", {})
      t:drain()
      t:publish(NAMELESS)
      t:drain()
      interrupt(t, app)
      t:advance "1m"
      assert.equal(1, #t:failed { error = "has no id" })
    end)
  end
end)

describe("suspects", function()
  it("leave the other consumers at least half of the time", function()
    local t = shop.start(function()
      moonpost.sleep "20s"
    end)
    for n = 1, 32 do
      t:send("order", {}, { id = n })
    end
    for _ = 1, 2 do
      t:advance "17s"
      t:crash()
    end
    t:advance "16s"
    local id = t:send("done", {})
    t:advance "21s"
    assert.equal("done", t:outcome("next", id).status)
    t:advance "15m"
    for n = 1, 32 do
      assert.equal("done", t:outcome("work", n).status)
    end
  end)

  it("do not include a message that was claimed ahead and had not started", function()
    local pace = "1ms"
    local t = shop.start(function()
      moonpost.sleep(pace)
    end, { concurrency = 4, retry = {} })
    for n = 1, 1500 do
      t:publish { exchange = "orders", routing_key = "order", id = n, body = "" }
    end
    t:advance "250ms"
    pace = "20s"
    t:advance "10ms"
    local leased = t.redis:call("HLEN", "{shop:0}:claims:work")
    t:crash()
    t:advance "17s"
    local blamed, ledger = 0, t.inspector:reader(t.fleet.members[1].worker).ledger
    for n = 1, 1500 do
      blamed = blamed + Claims.inspect(ledger, "work", identity.of("order", tostring(n))).lapses
    end
    assert.same({ true, 0 }, { leased > 100, blamed })
  end)
end)

it("an outage inside a consumer's `id` function is not charged", function()
  local t = shop.start(function() end, {
    id = function(msg)
      return moonpost.redis.call("ECHO", msg.data.order)
    end,
  })
  t:down "redis"
  t:publish { exchange = "orders", routing_key = "order", data = { order = "A" } }
  t:advance "2m"
  t:up "redis"
  t:advance "1m"
  assert.same({ { "done", 1, 1 }, {} }, { shop.outcome(t, "A"), t:failed() })
end)

it("a lease that a reload has shortened is renewed in time", function()
  local function handler()
    moonpost.sleep "25s"
  end
  local t = shop.launch { app = shop.app(handler, { lease = "10m" }), workers = 2 }
  t:send("order", {}, { id = "first" })
  t:send("order", {}, { id = "second" })
  t:advance "1s"
  t:reload(shop.app(handler, { lease = "5s" }))
  t:send("order", {}, { id = "twice" })
  t:advance "8s"
  for _ = 1, 2 do
    t:send("order", {}, { id = "twice" })
  end
  t:advance "2m"
  assert.same({ "done", 1, 1 }, shop.outcome(t, "twice"))
end)

describe('`retry_in = "ledger"`', function()
  local function third_time(msg)
    assert(msg.attempt == 3, "not yet")
  end

  for where, keys in pairs { consumer = { { retry_in = "ledger" } }, app = { nil, { retry_in = "ledger" } } } do
    it(("of the %s retries on time, with no wait queue"):format(where), function()
      local t = shop.start(third_time, keys[1], keys[2])
      local id = t:send("order", {})
      t:advance "69s"
      assert.same({ "retrying", 2, 2 }, shop.outcome(t, id))
      t:advance "2s"
      assert.same({ "done", 3, 3 }, shop.outcome(t, id))
      assert.same({}, { t.broker.queues["shop.work.wait.10s"], t.broker.queues["shop.work.wait.1m"] })
    end)
  end
end)
