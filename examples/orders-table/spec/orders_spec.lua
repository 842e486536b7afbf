local orders = require "orders"
local testing = require "moonpost.testing"

describe("an order", function()
  local t

  before_each(function()
    t = testing.start { app = "app.lua", sql = { schema = "shop.sql", schemas = { books = "books.sql" } } }
  end)

  after_each(function()
    t:stop()
  end)

  local function place(id, cents)
    t:run(function()
      orders.place { id = id, cents = cents }
    end)
  end

  local function revenue()
    return t.sql:database("books"):query "SELECT order_id, cents FROM revenue"
  end

  local ONCE = { { order_id = 1, cents = 1999 } }

  it("is booked once its row is published", function()
    place(1, 1999)
    t:drain()
    assert.same(ONCE, revenue())
    assert.equal(1, t.sql:rows()[1].status)
  end)

  it("sends nothing if its transaction does not commit", function()
    place(1, 1999)
    assert.error_matches(function()
      place(1, 500)
    end, "duplicate key")
    t:advance "1h"
    assert.equal(1, #t:sent "order.created")
  end)

  it("is booked once although its worker dies right after the commit", function()
    t:crash { step = "book", at = "after" }
    t.sql:insert { route = "order.created", body = { id = 1, cents = 1999 } }
    t:advance "1m"
    assert.same(ONCE, revenue())
  end)

  it("is booked once although it is sent again, and Redis has forgotten it", function()
    place(1, 1999)
    t:drain()
    t.redis:call "FLUSHALL"
    t.sql:execute "UPDATE moonpost_messages SET status = 0"
    t:drain()
    assert.equal(2, #t:sent "order.created")
    assert.same(ONCE, revenue())
  end)

  it("waits in the table while the broker is away", function()
    t:down "rabbitmq"
    place(1, 1999)
    t:advance "1h"
    assert.equal(0, t.sql:rows()[1].status)
    t:up "rabbitmq"
    t:advance "1m"
    assert.same(ONCE, revenue())
  end)
end)
