local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local outcome = shop.outcome

local function count(msg)
  msg:write("INCR", "count")
end

describe("a consumer", function()
  it("retries after each wait, and then stores the exact message", function()
    local times, hooked = {}, {}
    local t = shop.start(
      function(msg)
        times[msg.attempt] = moonpost.clock()
        error("boom " .. msg.routing_key, 0)
      end,
      nil,
      {
        on_failed = function(failure)
          hooked[#hooked + 1] = failure.id
        end,
      }
    )
    t:publish { exchange = "orders", routing_key = "order.x", id = "a", body = "\xFF", headers = { h = 1 } }
    t:advance "69s"
    assert.same({ "retrying", 2, 2 }, outcome(t, "a"))
    assert.near(1, t:outcome("work", "a").retry_in, 0.01)
    t:advance "1s"
    assert.same({ "failed", 3, 3 }, outcome(t, "a"))
    assert.near(10, times[2] - times[1], 0.01)
    assert.near(60, times[3] - times[2], 0.01)
    local failure = t:failed()[1]
    assert.same({ "consume", "\xFF", 1, 3 }, { failure.stage, failure.body, failure.headers.h, #failure.errors })
    assert.matches("boom order.x$", failure.error)
    t:advance "24h"
    assert.same({ { "a" }, 3 }, { hooked, #times })
  end)

  it("takes `false` and `nil, err` for failures", function()
    local t = shop.start(function(msg)
      if msg.attempt == 1 then
        return false
      end
      return nil, msg.attempt == 2 and "not yet" or nil
    end)
    local id = t:send("order", {})
    t:advance "1h"
    assert.same({ "done", 3, 3 }, outcome(t, id))
    assert.matches("not yet", t:outcome("work", id).error)
  end)

  it("commits an id once within the dedupe window, across workers, and again after it", function()
    local t = shop.launch { app = shop.app(count, { dedupe = "1h" }), workers = 3 }
    for _ = 1, 5 do
      t:publish { exchange = "orders", routing_key = "order", id = "a" }
    end
    t:advance "59m"
    t:send("order", {}, { id = "a" })
    t:drain()
    assert.same({ "1", 5 }, { t.redis:call("GET", "count"), t:outcome("work", "a").duplicates })
    t:advance "10m"
    assert.same({}, t.redis:call("KEYS", "*done:*"))
    t:send("order", {}, { id = "a" })
    t:drain()
    assert.equal("2", t.redis:call("GET", "count"))
  end)

  it("keeps two messages without an id apart, through their retries", function()
    local t = shop.start(error)
    t:publish { queue = "shop.work", body = "same" }
    t:publish { queue = "shop.work", body = "same" }
    t:advance "1h"
    local failed = t:failed()
    assert.same({ 2, 3, 3 }, { #failed, failed[1].attempts, failed[2].attempts })
  end)

  it("rejects at once, even under pcall, and also a body that is not JSON", function()
    local t = shop.start(function(msg)
      count(msg)
      pcall(msg.reject, msg, msg.data.why)
      error "went on"
    end)
    local id = t:send("order", { why = "no address" })
    t:send("order", "{cut", { id = "cut" })
    t:drain()
    assert.same({ "failed", 1, 1 }, outcome(t, id))
    assert.matches("rejected: no address", t:outcome("work", id).error)
    assert.matches("not JSON", t:outcome("work", "cut").error)
    assert.is_nil(t.redis:call("GET", "count"))
  end)

  it("comes back after the wait that msg:retry names, and spends an attempt on it", function()
    local t = shop.start(function(msg)
      pcall(msg.retry, msg, "3h", "later")
    end)
    local id = t:send("order", {})
    t:advance "179m"
    assert.same({ "retrying", 1, 1 }, outcome(t, id))
    t:advance "1m"
    assert.same({ "retrying", 2, 2 }, outcome(t, id))
    t:advance "3h"
    assert.same({ "failed", 3, 3 }, outcome(t, id))
  end)

  it("stops a handler at its timeout, and renews the lease of one that is merely slow", function()
    local app = shop.app(function(msg)
      count(msg)
      pcall(moonpost.sleep, msg.attempt == 1 and "1h" or "4m")
    end, { timeout = "5m" })
    local t = shop.launch { app = app, workers = 2 }
    local id = t:send("order", {})
    t:advance "299s"
    assert.same({ "running", 0, 1 }, outcome(t, id))
    t:advance "1m"
    t:send("order", {}, { id = id })
    t:advance "1h"
    assert.same({ "done", 2, 2 }, outcome(t, id))
    assert.matches("timed out after 300s", t:outcome("work", id).error)
    assert.equal("1", t.redis:call("GET", "count"))
  end)

  it("stops a handler that spins, and goes on with the others", function()
    local t = shop.start(function(msg)
      while msg.id == "spins" do
        pcall(type, msg)
      end
    end, { retry = {} }, { limits = { cpu = "200ms" } })
    t:send("order", {}, { id = "spins" })
    t:send("order", {}, { id = "fine" })
    t:drain()
    assert.matches("used the CPU", t:outcome("work", "spins").error)
    assert.equal("done", t:outcome("work", "fine").status)
  end)

  it("stops the `__tostring` of a returned error that spins", function()
    local function spin()
      repeat
        local forever = true
      until not forever
    end
    local t = shop.start(function()
      return nil, setmetatable({}, { __tostring = spin })
    end, { retry = {} }, { limits = { cpu = "200ms" } })
    local id = t:send("order", {})
    t:drain()
    assert.matches("used the CPU", t:outcome("work", id).error)
  end)

  it("runs no more handlers at once than its concurrency", function()
    local running, most = 0, 0
    local t = shop.start(function(msg)
      running = running + 1
      most = math.max(most, running)
      moonpost.sleep "1s"
      running = running - 1
      count(msg)
    end, { concurrency = 3 })
    for _ = 1, 20 do
      t:send("order", {})
    end
    t:advance "7s"
    assert.same({ 3, "20" }, { most, t.redis:call("GET", "count") })
  end)

  describe("with staged effects", function()
    it("drops those of a failed attempt, and commits those of the last", function()
      local t = shop.start(function(msg)
        msg:write("RPUSH", "attempts", msg.attempt)
        msg:send("done", { attempt = msg.attempt })
        assert(msg.attempt == 2)
      end)
      t:send("order", {})
      t:advance "1h"
      local sent = t:sent "done"
      assert.same({ { "2" }, 1, 2 }, { t.redis:call("LRANGE", "attempts", 0, -1), #sent, sent[1].data.attempt })
      assert.equal("done", t:outcome("next", sent[1].id).status)
    end)

    it("records a write that Redis refuses, which can only be discarded, and keeps the others", function()
      local t = shop.start(function(msg)
        msg:write("LPUSH", "text", 1)
        count(msg)
      end)
      t.redis:call("SET", "text", "a")
      local id = t:send("order", {})
      t:drain()
      assert.same({ "done", "1", "write" }, { outcome(t, id)[1], t.redis:call("GET", "count"), t:failed()[1].stage })
      assert.error_matches(function()
        t:replay("work", id)
      end, "can only be discarded")
      t:discard("work", id)
      assert.same({}, t:failed())
    end)
  end)

  describe("with a failed message", function()
    local t, id, keys, recovered

    before_each(function()
      keys, recovered = {}, {}
      t = shop.start(
        function(msg)
          local charge = msg:step("charge", function(key)
            keys[#keys + 1] = key
            return { number = #keys }
          end)
          assert(moonpost.state.mended)
          msg:write("SET", "charge", charge.number)
        end,
        nil,
        {
          on_recovered = function(failure)
            recovered[#recovered + 1] = failure.id
          end,
        }
      )
      id = t:send("order", {})
      t:advance "1h"
    end)

    it("gives a replay fresh attempts, and the steps that were done", function()
      t:replay("work", id)
      assert.same({ "replaying", 0, 3 }, outcome(t, id))
      t:advance "1h"
      assert.same({ "failed", 3, 6 }, outcome(t, id))
      t.state.mended = true
      t:replay("work", id)
      t:drain()
      assert.same({ "done", 1, 7 }, outcome(t, id))
      assert.same({ 1, "1", { id } }, { #keys, t.redis:call("GET", "charge"), recovered })
      assert.same({ 0, "success" }, { #t:failed(), t:failed({ status = "all" })[1].status })
    end)

    it("does not run a duplicate of it, until it is discarded", function()
      t.state.mended = true
      t:send("order", {}, { id = id })
      t:drain()
      assert.same({ "failed", 3, 3 }, outcome(t, id))
      t:discard("work", id)
      assert.same({ "discarded", 0, 3 }, outcome(t, id))
      t:send("order", {}, { id = id })
      t:drain()
      assert.same({ "done", 1, 4 }, outcome(t, id))
      assert.same({ keys[1], keys[1] }, keys)
    end)
  end)

  it("ends a message on the generation that it began with", function()
    local function generation(name)
      return shop.app(function(msg)
        moonpost.sleep "5s"
        msg:write("RPUSH", "ran", name .. msg.id)
      end)
    end
    local t = shop.launch { app = generation "old" }
    t:send("order", {}, { id = 1 })
    t:reload(generation "new")
    t:send("order", {}, { id = 2 })
    t:advance "1m"
    assert.same({ "old1", "new2" }, t.redis:call("LRANGE", "ran", 0, -1))
    assert.same({ 0, 0 }, { t.broker:depth "shop.work" })
  end)
end)
