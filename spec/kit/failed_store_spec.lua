local Fleet = require "moonpost.testing.fleet"
local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local function logged(t, words)
  local count = 0
  for _, entry in ipairs(t.logs) do
    count = count + (entry.message:find(words, 1, true) and 1 or 0)
  end
  return count
end

describe("an id that has failed and is sent again", function()
  local function start(seen)
    return shop.start(function(msg)
      seen[#seen + 1] = msg.data.total
      if msg.data.total < 0 then
        msg:reject "a negative total"
      end
    end)
  end

  local function send(t, total)
    t:send("order", { total = total }, { id = "42" })
    t:advance "1s"
  end

  it("is counted and logged, and a replay uses its new body", function()
    local seen = {}
    local t = start(seen)
    send(t, -1)
    t:advance "30d"
    send(t, 1)
    local failure = t:failed()[1]
    assert.same({ 1, -1, 1 }, { failure.resends, failure.data.total, failure.replacement.data.total })
    assert.equal(1, logged(t, "its new body is kept"))
    t:replay("work", "42")
    t:drain()
    assert.same({ -1, 1 }, seen)
    assert.equal(-1, t:failed({ status = "success" })[1].data.total)
  end)

  it("keeps the original through a failed replay, and a copy of that does not displace the new body", function()
    local seen = {}
    local t = start(seen)
    send(t, -1)
    send(t, -2)
    t:replay("work", "42")
    t:advance "1s"
    send(t, 3)
    send(t, -1)
    local failure = t:failed()[1]
    assert.same({ 3, -1, 3 }, { failure.resends, failure.data.total, failure.replacement.data.total })
    t:replay("work", "42")
    t:drain()
    assert.same({ -1, -2, 3 }, seen)
  end)

  it("is not counted when the broker only delivers the first message again", function()
    local t = start {}
    send(t, -1)
    t:crash()
    t:advance "1m"
    assert.equal(0, t:failed()[1].resends)
  end)

  it("keeps the new body of a send that the broker refuses again", function()
    local t = shop.start(function() end, {}, { routes = { stray = { exchange = "orders", retry = {} } } })
    for total = 1, 2 do
      t:send("stray", { total = total }, { id = "42" })
      t:advance "1s"
    end
    assert.equal(2, t:failed()[1].replacement.data.total)
  end)
end)

describe("a record that is being replayed", function()
  local function replaying()
    local charges = {}
    local function handler(msg)
      msg:step("charge", function()
        charges[#charges + 1] = msg.id
      end)
      assert(charges.mended, "broken")
    end
    local t = shop.start(handler, { retry = {} })
    t:send("order", {}, { id = "a" })
    t:advance "1s"
    t.redis:call("SADD", "{shop:0}:paused", "work")
    t:advance "3s"
    t:replay("work", "a")
    charges.mended = true
    return t, charges, shop.app(handler, { retry = {} })
  end

  it("cannot be discarded, so its finished steps do not run again", function()
    local t, charges = replaying()
    assert.error_matches(function()
      t:discard("work", "a")
    end, "is being replayed")
    t.redis:call("SREM", "{shop:0}:paused", "work")
    t:advance "5s"
    assert.same({ "done", 1 }, { t:outcome("work", "a").status, #charges })
  end)

  it("can be once its consumer is removed, and then does not run if that comes back", function()
    local t, charges, app = replaying()
    t:reload { name = "shop", routes = app.routes, consumers = { next = app.consumers.next } }
    t:advance "3s"
    t:discard("work", "a")
    assert.same({}, t:failed())
    t.redis:call("SREM", "{shop:0}:paused", "work")
    t:reload(app)
    t:advance "5s"
    assert.equal(1, t:outcome("work", "a").runs)
    assert.matches("discarded while its replay", t:failed()[1].error)
    t:replay("work", "a")
    t:advance "1s"
    assert.same({ "done", 1 }, { t:outcome("work", "a").status, #charges })
  end)
end)

describe("calls of `on_failed`", function()
  local function reject(msg)
    msg:reject "no"
  end

  it("do not wait for one that hangs", function()
    local called = 0
    local t = shop.start(reject, {}, {
      on_failed = function(failure)
        called = called + 1
        moonpost.sleep(failure.id == "1" and "1h" or "10ms")
      end,
    })
    for id = 1, 100 do
      t:send("order", {}, { id = id })
    end
    t:advance "2s"
    assert.equal(100, called)
  end)

  it("are all made when only one of two workers has the hook", function()
    local called = 0
    local t = shop.start(reject, {}, {
      on_failed = function()
        called = called + 1
      end,
    })
    local options = setmetatable({ app = shop.app(reject) }, { __index = t.fleet.options })
    local other = Fleet.new(t.world, options)
    other:start(1)
    other:await(10)
    for id = 1, 300 do
      t:send("order", {}, { id = id })
    end
    t:advance "10s"
    other:kill()
    assert.equal(300, called)
  end)

  it("hold no more than their share of `limits.held`", function()
    local running, most, called = 0, 0, 0
    local t = shop.start(reject, {}, {
      limits = { held = "1MiB" },
      on_failed = function()
        running, called = running + 1, called + 1
        most = math.max(most, running)
        moonpost.sleep "1s"
        running = running - 1
      end,
    })
    for _ = 1, 12 do
      t:send("order", ("x"):rep(100000))
    end
    t:advance "20s"
    assert.same({ 12, 3 }, { called, most })
  end)
end)
