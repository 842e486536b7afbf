-- A clock steps by an hour, either way: that of the workers, or that of Redis, which times the ledger.

local moonpost = require "moonpost"
local testing = require "moonpost.testing"

local t, runs, ticks

local function handler(msg)
  runs = runs + 1
  moonpost.sleep "10s"
  msg:write("INCR", "commits")
end

before_each(function()
  runs, ticks = 0, 0
  local function tick()
    ticks = ticks + 1
  end
  t = testing.start {
    workers = 2,
    app = {
      name = "shop",
      routes = { order = { exchange = "shop" } },
      consumers = { billing = { exchange = "shop", bind = "#", handler = handler, lease = "3s" } },
      timers = { report = { every = "10s", handler = tick } },
    },
  }
end)

after_each(function()
  t:stop()
end)

local STEPS = {}

function STEPS.workers(seconds)
  for _, member in ipairs(t.fleet.members) do
    member.machine:step_clock(seconds)
  end
end

function STEPS.redis(seconds)
  t.redis:step_clock(seconds)
end

for _, case in ipairs { { "workers", 3600 }, { "workers", -3600 }, { "redis", 3600 }, { "redis", -3600 } } do
  local whose, seconds = table.unpack(case)

  describe(("after a step of %+ds on the clock of %s,"):format(seconds, whose), function()
    it("ids stay unique", function()
      local seen = {}
      for _, step in ipairs { seconds, -seconds, 0 } do
        for _ = 1, 10 do
          local id = t:run(moonpost.uuid)
          assert.is_nil(seen[id])
          seen[id] = true
        end
        STEPS[whose](step)
      end
    end)

    it("a live worker keeps its lease", function()
      t:send("order", {}, { id = 1 })
      t:advance "500ms"
      STEPS[whose](seconds)
      -- To Redis a step forward ends every lease, until its next renewal.
      t:advance(whose == "redis" and seconds > 0 and "1s" or "0s")
      t:send("order", {}, { id = 1 })
      t:advance "20s"
      assert.same({ 1, "1" }, { runs, t.redis:call("GET", "commits") })
    end)

    it("a dead worker's lease still lapses in its time", function()
      t:send("order", {}, { id = 1 })
      t:advance "500ms"
      t:crash()
      STEPS[whose](seconds)
      t:advance "16s"
      assert.same({ 2, "1" }, { runs, t.redis:call("GET", "commits") })
    end)

    it("a timer neither stalls nor bursts", function()
      t:advance "25s"
      ticks = 0
      STEPS[whose](seconds)
      t:advance "100s"
      assert.near(10, ticks, 1)
    end)
  end)
end
