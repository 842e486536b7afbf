local testing = require "moonpost.testing"

describe("the shop", function()
  local t

  local function order(id, card)
    return t:send("order.created", { id = id, cents = 1500, card = card or "1111" }, { id = id })
  end

  local function books()
    return {
      revenue = t.redis:call("GET", "shop:revenue") or nil,
      shipped = t.redis:call("LRANGE", "shop:shipped", 0, -1),
    }
  end

  before_each(function()
    t = testing.start { app = "app.lua" }
  end)

  after_each(function()
    t:stop()
  end)

  it("charges and ships an order once, although it is sent twice", function()
    order(1)
    order(1)
    t:advance "1h"
    assert.same({ revenue = "1500", shipped = { "1" } }, books())
    assert.equal(1, #t:sent "order.paid")
  end)

  it("tries a declined card again", function()
    t.redis:call("HSET", "bank:declines", "4444", 2)
    local id = order(2, "4444")
    t:drain()
    assert.equal("retrying", t:outcome("billing", id).status)
    t:advance "1m"
    assert.equal(3, t:outcome("billing", id).runs)
    assert.same({ revenue = "1500", shipped = { "2" } }, books())
  end)

  it("ships nothing while a card stays declined, and recovers the order on replay", function()
    t.redis:call("HSET", "bank:declines", "5555", 100)
    local id = order(3, "5555")
    t:advance "1h"
    assert.matches("the bank declined card 5555", t:failed()[1].error)
    assert.same({ shipped = {} }, books())

    t.redis:call("HDEL", "bank:declines", "5555")
    t:replay("billing", id)
    t:drain()
    assert.same({}, t:failed())
    assert.same({ revenue = "1500", shipped = { "3" } }, books())
  end)

  it("rejects an order without an amount at once", function()
    local id = t:send("order.created", { id = 4 })
    t:drain()
    assert.equal("failed", t:outcome("billing", id).status)
    assert.equal(1, t:outcome("billing", id).runs)
  end)

  it("does not go to the bank again when the worker dies after the charge", function()
    t:crash { consumer = "billing", step = "charge", at = "after" }
    local id = order(5)
    t:drain()
    t.redis:call("HSET", "bank:declines", "1111", 100)
    t:advance "1m"
    assert.equal(2, t:outcome("billing", id).runs)
    assert.same({ revenue = "1500", shipped = { "5" } }, books())
  end)
end)
