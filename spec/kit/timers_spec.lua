local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

-- 2030-03-09 00:00 UTC. New York's clocks skip from 02:00 to 03:00 on the 10th.
local MARCH = 1899244800

local function start(timer, options)
  local ticks = {}
  options = options or {}
  function timer.handler(tick)
    ticks[#ticks + 1] = os.date("!%d %H:%M", math.floor(tick.time)) .. (tick.missed and " missed" or "")
    return not timer.timeout
  end
  options.app = shop.app(function() end, {}, { timers = { report = timer } })
  return shop.launch(options), ticks
end

describe("a timer", function()
  it("follows Spring's six fields, once for three workers", function()
    local t, ticks = start({ cron = "0 0 0/1 * * ?" }, { workers = 3 })
    t:advance "190m"
    assert.same({ "01 01:00", "01 02:00", "01 03:00" }, ticks)
  end)

  it("runs once for all the ticks that a downtime has missed", function()
    local t, ticks = start { every = "1h" }
    t:down "redis"
    t:advance "200m"
    t:up "redis"
    t:advance "45m"
    assert.same({ "01 01:00 missed", "01 04:00" }, ticks)
  end)

  it("skips them if it is told to", function()
    local t, ticks = start { every = "1h", missed = "skip" }
    t:down "redis"
    t:advance "200m"
    t:up "redis"
    t:advance "45m"
    assert.same({ "01 04:00" }, ticks)
  end)

  it("fires a time that daylight saving skips right after the gap", function()
    local t, ticks = start({ cron = "30 2 * * *", timezone = "America/New_York" }, { time = MARCH })
    t:advance "3d"
    assert.same({ "09 07:30", "10 07:00", "11 06:30" }, ticks)
  end)

  it("logs a run that fails, and goes on with the next tick", function()
    local t, ticks = start { every = "1h", timeout = "1m" }
    t:advance "121m"
    assert.same({ "01 01:00", "01 02:00" }, ticks)
    assert.same({ "the timer failed: it returned false", "report" }, { t.logs[#t.logs].message, t.logs[#t.logs].timer })
  end)

  it("lets a tick finish its tasks through a reload", function()
    local result
    local function handler()
      local nap = moonpost.timer.after("10s", function()
        return "woke"
      end)
      result = nap:join()
    end
    local app = shop.app(function() end, nil, { timers = { report = { every = "1h", handler = handler } } })
    local t = shop.launch { app = app }
    t:advance "3602s"
    t:reload(app)
    t:advance "1m"
    assert.equal("woke", result)
  end)
end)

describe("an operator", function()
  local function operate(t, fn)
    return t:run(function()
      return fn(require("moonpost.app.guard").scope().worker)
    end)
  end

  local function pause(t, paused)
    operate(t, function(worker)
      worker.control:mark_timer("paused", "report", paused, worker:deadline())
    end)
  end

  it("pauses a timer through a restart, and its ticks meanwhile are not made up for", function()
    local t, ticks = start({ every = "10m" }, { workers = 2 })
    pause(t, true)
    t:advance "15m"
    t:crash()
    t:advance "10m"
    pause(t, false)
    t:advance "6m"
    assert.same({ "01 00:30" }, ticks)
  end)

  it("runs a paused timer now, once for three workers, and leaves its schedule as it was", function()
    local t, ticks = start({ every = "10m" }, { workers = 3 })
    pause(t, true)
    t:advance "3m"
    assert.is_true(operate(t, function(worker)
      return require("moonpost.operations.timers").run(worker, "report")
    end))
    pause(t, false)
    t:advance "8m"
    assert.same({ "01 00:03", "01 00:10" }, ticks)
  end)
end)
