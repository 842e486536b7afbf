local signature = require "signature"
local testing = require "moonpost.testing"

describe("the partner's webhooks", function()
  local t

  before_each(function()
    t = testing.start { app = "app.lua", env = { PARTNER_SECRET = "shared" } }
    t.http:stub("POST", "*/shipments", { json = { id = "S1" } })
    t.http:stub("POST", "*/texts")
  end)

  after_each(function()
    t:stop()
  end)

  local function ship(count)
    local ids = {}
    for number = 1, count do
      ids[number] = t:send("order.shipped", { id = number, phone = "555-0100" })
    end
    return ids
  end

  local function calls(path)
    local found = {}
    for _, request in ipairs(t.http.requests) do
      found[#found + 1] = request.url:find(path .. "$") and request or nil
    end
    return found
  end

  it("repeats a failed step with the same key, and never a finished one", function()
    t.http:stub("POST", "*/shipments", { fail = "reset" }, { json = { id = "S1" } })
    t.http:stub("POST", "*/texts", { status = 500 }, { status = 200 })
    local id = ship(1)[1]
    t:advance "1h"
    local webhooks = calls "/shipments"
    assert.equal(2, #webhooks)
    assert.is_string(webhooks[1].headers["idempotency-key"])
    assert.equal(webhooks[1].headers["idempotency-key"], webhooks[2].headers["idempotency-key"])
    assert.equal("shipment=S1&to=555-0100", calls("/texts")[2].body)
    assert.equal("done", t:outcome("partner", id).status)
  end)

  it("signs what it sends", function()
    ship(1)
    t:drain()
    t:run(function()
      assert.is_string(signature.verify("shared", t.http.requests[1]))
      assert.is_false(signature.verify("another", t.http.requests[1]))
    end)
  end)

  it("waits as long as the partner asks", function()
    t.http:stub("POST", "*/shipments", { status = 429, headers = { ["Retry-After"] = 120 } }, { json = { id = "S1" } })
    ship(1)
    t:advance "1h"
    local first, second = table.unpack(calls "/shipments")
    assert.near(120, second.time - first.time, 2)
  end)

  it("gives up at once on what the partner will not take", function()
    t.http:stub("POST", "*/shipments", { status = 422, body = "no such order" })
    ship(1)
    t:advance "1h"
    assert.equal(1, #t.http.requests)
    assert.matches("no such order", t:failed()[1].error)
  end)

  it("sends no second text when the first may have gone", function()
    t.http:stub("POST", "*/texts", { fail = "stall" })
    ship(1)
    t:advance "1h"
    assert.equal(1, #calls "/texts")
    assert.equal("text", t:failed()[1].uncertain)
  end)

  it("starts at most ten messages a second", function()
    ship(35)
    t:advance "10s"
    local webhooks = calls "/shipments"
    assert.equal(35, #webhooks)
    for index = 11, #webhooks do
      assert.is_true(webhooks[index].time - webhooks[index - 10].time > 0.99)
    end
  end)

  it("only probes while the partner is down, for longer than the retries would last", function()
    t.http:stub("POST", "*/shipments", { status = 503 })
    local ids = ship(20)
    t:advance "1m"
    local before = #t.http.requests
    t:advance "1h"
    assert.near(120, #t.http.requests - before, 5)
    t.http:stub("POST", "*/shipments", { json = { id = "S1" } })
    t:advance "2m"
    for _, id in ipairs(ids) do
      assert.equal("done", t:outcome("partner", id).status)
    end
    assert.same({}, t:failed())
  end)
end)
