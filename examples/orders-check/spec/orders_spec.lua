local orders = require "orders"
local testing = require "moonpost.testing"

describe("an order", function()
  local t

  before_each(function()
    t = testing.start { app = "app.lua" }
  end)

  after_each(function()
    t:stop()
  end)

  local function place()
    t:run(function()
      orders.place { id = 1, cents = 1999 }
    end)
  end

  it("is counted once, and its check ends with the receipt", function()
    t.sql:stub "INSERT INTO orders"
    place()
    t:advance "1h"
    assert.equal("1999", t.redis:call("GET", "checkshop:revenue"))
    assert.equal(1, #t:sent "order.created")
    assert.equal(1, #t.sql.queries)
  end)

  it("arrives although the answer to its commit was lost", function()
    t.sql:stub("INSERT INTO orders", { fail = "reset" })
    t.sql:stub("FROM orders", { { id = 1, cents = 1999 } })
    assert.has_error(place)
    t:advance "1h"
    assert.equal("1999", t.redis:call("GET", "checkshop:revenue"))
  end)

  it("never arrives if it was not committed", function()
    t.sql:stub("INSERT INTO orders", { fail = "refuse" })
    t.sql:stub("FROM orders", {})
    assert.has_error(place)
    t:advance "1h"
    assert.same({}, t:sent "order.created")
    assert.same({}, t:failed())
  end)
end)
