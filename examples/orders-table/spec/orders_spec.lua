local orders = require "orders"
local testing = require "moonpost.testing"

describe("an order", function()
  local t

  before_each(function()
    t = testing.start { app = "app.lua" }
    t.sql:stub "INSERT INTO orders"
  end)

  after_each(function()
    t:stop()
  end)

  local function place(id, cents)
    t:run(function()
      orders.place { id = id, cents = cents }
    end)
  end

  it("is counted once its row is published", function()
    place(1, 1999)
    t:drain()
    assert.equal("1999", t.redis:call("GET", "tableshop:revenue"))
    assert.equal(1, t.sql:rows()[1].status)
  end)

  it("sends nothing if its transaction does not commit", function()
    t.sql:stub("COMMIT", { error = "could not serialize access" })
    assert.has_error(function()
      place(1, 1999)
    end)
    t:advance "1h"
    assert.same({}, t:sent "order.created")
  end)

  it("waits in the table while the broker is away", function()
    t:down "rabbitmq"
    t.sql:insert { route = "order.created", body = { id = 2, cents = 500 } }
    t:advance "1h"
    assert.equal(0, t.sql:rows()[1].status)
    t:up "rabbitmq"
    t:advance "1m"
    assert.equal("500", t.redis:call("GET", "tableshop:revenue"))
  end)
end)
