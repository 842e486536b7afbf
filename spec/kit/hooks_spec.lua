local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

describe("the failure hooks", function()
  it("are called in order, even if the record recovers while `on_failed` is still failing", function()
    local calls, mended, mirror_up = {}, false, false
    local function note(failure)
      assert(mirror_up, "the mirror is down")
      calls[#calls + 1] = ("%s %s %s"):format(failure.id, failure.status, failure.data.n)
    end
    local t = shop.start(function()
      return mended
    end, { retry = {} }, { on_failed = note, on_recovered = note })
    t:send("order", { n = 7 }, { id = "a" })
    t:advance "5s"
    mended = true
    t:replay("work", "a")
    t:advance "1s"
    assert.equal("done", t:outcome("work", "a").status)
    mirror_up = true
    t:advance "2m"
    assert.same({ "a failed 7", "a success 7" }, calls)
  end)

  it("are called again when their worker dies in them", function()
    local calls = 0
    local t = shop.start(function()
      return false
    end, { retry = {} }, {
      on_failed = function()
        calls = calls + 1
        moonpost.sleep "5s"
      end,
    })
    t:send("order", {})
    t:advance "1s"
    t:crash()
    t:advance "1h"
    assert.equal(2, calls)
  end)
end)

describe("a consumer's `id` function", function()
  local function nothing() end

  it("replaces the whole identity, routing key included", function()
    local t = shop.start(nothing, {
      id = function(msg)
        return msg.data.order
      end,
    })
    t:publish { exchange = "orders", routing_key = "order.a", data = { order = 42 }, id = "x" }
    t:publish { exchange = "orders", routing_key = "order.b", data = { order = 42 } }
    t:advance "2s"
    local outcome = t:outcome("work", "42")
    assert.same({ "done", 1, 1 }, { outcome.status, outcome.runs, outcome.duplicates })
  end)

  it("rejects when it fails, and the record recovers under the identity that the mended one gives", function()
    local field = "missing"
    local t = shop.start(nothing, {
      id = function(msg)
        return msg.data[field]
      end,
    })
    t:send("order", { order = 42 }, { id = "x" })
    t:drain()
    assert.matches("`id` function failed: nil is not an id", t:failed()[1].error, 1, true)
    field = "order"
    t:replay("work", "x")
    t:drain()
    assert.same({}, t:failed())
    assert.equal("x", t:failed({ status = "success" })[1].id)
  end)
end)

it("calls `on_failed` for a message that fails again while the call for its discarded record still runs", function()
  local calls = 0
  local t = shop.start(function()
    return false
  end, { retry = {} }, {
    on_failed = function()
      calls = calls + 1
      moonpost.sleep(calls == 1 and "5s" or "1h")
    end,
  })
  t:send("order", {}, { id = "a" })
  t:advance "1s"
  t:discard("work", "a")
  t:send("order", {}, { id = "a" })
  t:advance "10s"
  t:crash()
  t:advance "40s"
  assert.equal(3, calls)
end)
