local testing = require "moonpost.testing"

local EVENTS = { "created", "paid", "shipped" }

describe("an order's history", function()
  local t

  local function history(order)
    return t.redis:call("LRANGE", "history:" .. order, 0, -1)
  end

  before_each(function()
    t = testing.start { app = "app.lua", workers = 2 }
    t.redis:call("SADD", "history:locked", 1)
    for _, event in ipairs(EVENTS) do
      for order = 1, 2 do
        t:send("order.changed", { event = event }, { key = order, id = order .. event })
      end
    end
  end)

  after_each(function()
    t:stop()
  end)

  it("stays in order while its handler fails and a worker is killed, and other orders go on", function()
    t:crash { consumer = "history" }
    t:advance "10s"
    assert.same({ {}, EVENTS }, { history(1), history(2) })
    assert.equal("parked", t:outcome("history", "1paid").status)

    t.redis:call("SREM", "history:locked", 1)
    t:advance "1m"
    assert.same(EVENTS, history(1))
  end)

  it("waits for an event that has failed for good, until that is replayed", function()
    t:advance "10m"
    t.redis:call("SREM", "history:locked", 1)
    t:advance "1m"
    assert.same({ {}, "failed" }, { history(1), t:outcome("history", "1created").status })

    t:replay("history", "1created")
    t:advance "2s"
    assert.same(EVENTS, history(1))
  end)
end)
