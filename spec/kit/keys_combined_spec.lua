-- Keys and batches together with steps, a breaker, a rate limit, a pause and check delivery.

local guard = require "moonpost.app.guard"
local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local KINDS = {
  ordered = { ordered = true },
  per_key = { per_key = { concurrency = 1 } },
  batch = { batch = { size = 4, wait = "100ms" } },
  ["ordered with batch"] = { ordered = true, batch = { size = 4, wait = "100ms" } },
}

for kind, own in pairs(KINDS) do
  describe("a consumer with " .. kind, function()
    local function start(each, more, route)
      local consumer = more or {}
      for name, value in pairs(own) do
        consumer[name] = value
      end
      local app = shop.app(function(given)
        for _, msg in ipairs(own.batch and given or { given }) do
          each(msg)
          msg:write("RPUSH", "done:" .. msg.key, msg.data.n)
        end
      end, consumer)
      app.routes.order = route or app.routes.order
      return shop.launch { app = app, workers = 2 }
    end

    local function send(t)
      for n = 1, 4 do
        for _, key in ipairs { "A", "B" } do
          t:send("order", { n = n }, { key = key, id = key .. n })
        end
      end
    end

    local function assert_done(t)
      for _, key in ipairs { "A", "B" } do
        local done = t.redis:call("LRANGE", "done:" .. key, 0, -1)
        if not own.ordered then
          table.sort(done)
        end
        assert.same({ "1", "2", "3", "4" }, done)
      end
      assert.same({ {}, {} }, { t:failed(), t.redis:call("KEYS", "*:lines:*") })
    end

    it("runs each step once through a retry and a crash", function()
      local runs = {}
      local t = start(function(msg)
        msg:step("reserve", function()
          runs[#runs + 1] = msg.id
        end)
        assert(msg.id ~= "A2" or msg.attempt > 1, "not yet")
      end, { lease = "2s" })
      t:crash { consumer = "work", at = "before" }
      send(t)
      t:advance "1m"
      assert_done(t)
      assert.equal(8, #runs)
    end)

    it("waits behind an open breaker, and spends no more attempts there", function()
      local down, runs = true, 0
      local t = start(function()
        runs = runs + 1
        assert(not down, "the bank is down")
      end, { breaker = { failures = 2, cooldown = "20s" }, retry = { "1s", "1s", "1s" } })
      send(t)
      t:advance "5s"
      local before = runs
      t:advance "65s"
      assert.is_true(runs > before and runs <= before + 4)
      down = false
      t:advance "40s"
      assert_done(t)
    end)

    it("keeps the consumer's rate", function()
      local starts = {}
      local t = start(function()
        starts[#starts + 1] = moonpost.time()
      end, { rate = { limit = 2, per = "1s" } })
      send(t)
      t:advance "10s"
      assert_done(t)
      assert.is_true(starts[8] - starts[1] >= 2.8)
    end)

    it("starts nothing while it is paused, and goes on from where it was", function()
      local runs = 0
      local t = start(function()
        runs = runs + 1
        moonpost.sleep "2s"
      end, { concurrency = 1 })
      local function pause(paused)
        t:run(function()
          require("moonpost.operations.fleet").pause(guard.scope().worker, "work", paused)
        end)
      end
      pause(true)
      send(t)
      t:advance "10s"
      assert.equal(0, runs)
      pause(false)
      t:advance "1s"
      pause(true)
      t:advance "10s"
      local before = runs
      t:advance "30s"
      assert.equal(before, runs)
      pause(false)
      t:advance "30s"
      assert_done(t)
      assert.equal(8, runs)
    end)

    it("answers check delivery, and handles each message once although one waits past its checks", function()
      local route = { exchange = "orders", delivery = "check", check_after = { "2s", "2s", "30s" } }
      local t = start(function(msg)
        assert(msg.id ~= "A1" or msg.attempt > 1, "not yet")
      end, nil, route)
      send(t)
      t:advance "1m"
      assert_done(t)
    end)
  end)
end
