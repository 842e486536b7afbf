local testing = require "moonpost.testing"

describe("a checkout", function()
  local t

  local function order()
    t:send("order.created", { id = 1, items = { { name = "tea" }, { name = "cup" } } }, { id = 1 })
    t:drain()
  end

  local function pay()
    t:send("payment.confirmed", { order = 1, amount = 30 })
    t:drain()
  end

  local function booked(book, account)
    return tonumber(t.redis:call("HGET", "{books}:" .. book, account)) or 0
  end

  before_each(function()
    t = testing.start { app = "app.lua" }
  end)

  after_each(function()
    t:stop()
  end)

  it("holds the stock while it waits, packs once it is paid, and asks for a review three days later", function()
    order()
    assert.same({ "payment", 2 }, { t:outcome("checkout", 1).wait.name, booked("stock", "reserved") })
    t:advance "29m"
    pay()
    assert.same({ 2, 30 }, { booked("stock", "packed"), booked("money", "earned") })
    t:advance "73h"
    assert.equal("done", t:outcome("checkout", 1).status)
    local told = { "Please pay within 30 minutes.", "2 of 2 items are on their way.", "How did we do?" }
    assert.same(told, t.redis:call("LRANGE", "told:1", 0, -1))
  end)

  it("counts a payment that came before its order", function()
    pay()
    t:advance "1h"
    order()
    assert.same({ "settle in", 30 }, { t:outcome("checkout", 1).wait.name, booked("money", "earned") })
  end)

  it("gives the stock back if it is never paid", function()
    order()
    t:advance "30d"
    assert.same({ "undone", 0 }, { t:outcome("checkout", 1).status, booked("stock", "shelf") })
  end)

  it("refunds a payment that comes too late", function()
    order()
    t:advance "31m"
    pay()
    assert.same({ 0, 0, 30 }, { booked("stock", "shelf"), booked("money", "earned"), booked("money", "refunded") })
  end)
end)
