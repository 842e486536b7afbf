-- The real roles over in-memory servers and a virtual clock: nothing to start, and nothing sleeps.

local testing = require "moonpost.testing"

describe("thanks", function()
  local t ---@type moonpost.testing.Kit

  before_each(function()
    t = testing.start { app = "app.lua" }
  end)

  after_each(function()
    t:stop()
  end)

  it("handles an order", function()
    local id = t:send("order.created", { id = 1, customer = "Ada" })
    t:drain()
    local outcome = t:outcome("thanks", id)
    assert.equal("done", outcome.status, outcome.error)
  end)

  it("counts an order once although it is sent twice", function()
    t:send("order.created", { id = 1, customer = "Ada" }, { id = "order-1" })
    t:send("order.created", { id = 1, customer = "Ada" }, { id = "order-1" })
    t:advance "1h"
    assert.equal("1", t.redis:call("GET", "@NAME@:thanked"))
  end)

  it("sets aside an order without a customer", function()
    local id = t:send("order.created", { id = 2 })
    t:drain()
    assert.equal("failed", t:outcome("thanks", id).status)
    assert.matches("names no customer", t:failed()[1].error)
  end)
end)
