-- Waiting workflows through a canary and a rollback.

local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local ORDERS = 120

-- `waits` does what lies between the two stretches.
local function app(version, waits, paid)
  local function handler(msg)
    msg:step("reserve", function()
      moonpost.redis.call("HINCRBY", "reserved", msg.id, 1)
    end)
    msg:write("HINCRBY", "asked", msg.id, 1)
    msg:send("done", {})
    waits(msg)
    msg:write("HINCRBY", "ended", msg.id, 1)
    msg:write("HINCRBY", "versions", version, 1)
  end
  local awaits = paid ~= false and { paid = { exchange = "payments", bind = paid or "paid" } } or nil
  local spec = shop.app(handler, { awaits = awaits, retry = {} }, { release = version })
  spec.routes.paid = paid == nil and { exchange = "payments" } or nil
  return spec
end

local function payment(msg)
  assert(msg:wait("payment", { event = "paid", key = msg.id, timeout = "1h" }))
end

local function nothing() end

local function rest(msg)
  msg:sleep("rest", "5s")
end

local function send(t, route)
  t:run(function()
    for id = 1, ORDERS do
      moonpost.send(route, {}, { id = id, key = route == "paid" and id or nil })
    end
  end)
  t:advance "1s"
end

local function count(t, version)
  return tonumber(t.redis:call("HGET", "versions", version) or 0)
end

local function assert_each_once(t)
  for _, key in ipairs { "reserved", "asked", "ended" } do
    assert.equal(("1"):rep(ORDERS), table.concat(t.redis:call("HVALS", key)), key)
  end
  assert.same({ ORDERS, {} }, { #t:sent "done", t:failed() })
end

local HALF = { share = "50%", span = "20s" }

describe("a waiting workflow", function()
  it("is resumed by the old code when a canary fails after the wait", function()
    local t = shop.launch { app = app("old", payment), workers = 2 }
    local canary = t:canary(
      app("new", function(msg)
        payment(msg)
        error "boom"
      end),
      HALF
    )
    send(t, "order")
    send(t, "paid")
    t:advance "3s"
    assert.same({ "dropped", ORDERS }, { canary.outcome, count(t, "old") })
    assert.is_true(canary.new.failures > 0 and canary.new.failures < canary.new.attempts)
    assert_each_once(t)
  end)

  it("outlasts a promotion and a rollback", function()
    local t = shop.launch { app = app("old", payment), workers = 2 }
    local canary = t:canary(app("new", payment), HALF)
    send(t, "order")
    t:advance "25s"
    assert.same({ "promoted", 2 }, { canary.outcome, #canary.command.result.summary.consumers })
    t:rollback()
    send(t, "paid")
    assert.equal(ORDERS, count(t, "old"))
    assert_each_once(t)
  end)

  it("goes back to the canary that parked it, so that a canary can add a wait", function()
    local t = shop.launch { app = app("old", nothing), workers = 2 }
    local canary = t:canary(app("new", rest), HALF)
    send(t, "order")
    t:advance "10s"
    assert.near(ORDERS / 2, count(t, "new"), 20)
    assert.same({ "running", 0 }, { canary.outcome, canary.old.failures })
    assert_each_once(t)
  end)

  it("drops a canary that has lost its wait", function()
    local t = shop.launch { app = app("old", rest), workers = 2 }
    send(t, "order")
    local canary = t:canary(app("new", nothing), HALF)
    t:advance "10s"
    assert.same({ "dropped", ORDERS }, { canary.outcome, count(t, "old") })
    assert_each_once(t)
  end)

  for name, deploy in pairs {
    ["a canary is dropped"] = function(t, new)
      t:canary(new, { share = "99%" })
    end,
    ["a rollback"] = function(t, new)
      t:reload(new)
    end,
  } do
    it("fails by name at a wait that the old code lacks after " .. name .. ", and can be replayed", function()
      local t, new = shop.launch { app = app("old", nothing), workers = 2 }, app("new", rest)
      deploy(t, new)
      send(t, "order")
      t:rollback()
      t:advance "10s"
      local failures = t:failed()
      assert.same({ true, ORDERS }, { #failures > ORDERS - 10, #failures + count(t, "old") })
      t:reload(new)
      for _, failure in ipairs(failures) do
        assert.matches('no longer passes wait "rest"', failure.error)
        t:replay("work", failure.id)
      end
      t:advance "1s"
      assert_each_once(t)
    end)
  end

  it("is not begun by a canary for an event that nobody reads yet", function()
    for _, before in ipairs { false, "settled" } do
      local t = shop.launch { app = app("old", nothing, before) }
      local _, err = pcall(t.canary, t, app("new", payment, "cleared"))
      assert.matches("consumers.work.awaits.paid: a canary cannot try this", tostring(err))
      t:stop()
    end
  end)
end)
