local fleet = require "moonpost.operations.fleet"
local guard = require "moonpost.app.guard"
local moonpost = require "moonpost"
local overview = require "moonpost.operations.status"
local shop = require "spec.kit.shop"

local function send(t, count)
  local ids = {}
  for index = 1, count do
    ids[index] = t:send("order", { n = index })
  end
  return ids
end

local function waiting(t)
  return t:run(function()
    return overview.read(guard.scope().worker, 1).consumers[2].waiting
  end)
end

local function pause(t, paused)
  t:run(function()
    fleet.pause(guard.scope().worker, "work", paused)
  end)
end

describe("a rate limit", function()
  it("holds in every window across three workers, and costs no attempts", function()
    local starts = {}
    local app = shop.app(function()
      starts[#starts + 1] = moonpost.time()
    end, { rate = { limit = 5, per = "2s" }, retry = {} })
    local t = shop.launch { app = app, workers = 3 }
    local ids = send(t, 42)
    t:advance "3s"
    assert.equal(10, #starts)
    assert.equal("rate", waiting(t))
    t:advance "14s"
    assert.equal(42, #starts)
    for index = 6, 42 do
      assert.is_true(starts[index] - starts[index - 5] >= 1.999)
    end
    assert.same({ "done", 1, 1 }, shop.outcome(t, ids[42]))
    assert.is_nil(waiting(t))
  end)

  it("ends with the reload that removes it", function()
    local runs = 0
    local function handler()
      runs = runs + 1
    end
    local t = shop.start(handler, { rate = { limit = 1, per = "1h" } })
    send(t, 5)
    t:drain()
    assert.equal(1, runs)
    t:reload(shop.app(handler))
    t:drain()
    assert.equal(5, runs)
  end)
end)

describe("a circuit breaker", function()
  local healthy, runs
  local function start(workers)
    healthy, runs = false, 0
    local app = shop.app(function(msg)
      runs = runs + 1
      if msg.data.bad then
        return msg:reject "no such order"
      end
      return healthy and not msg.data.poison
    end, { breaker = { failures = 3, cooldown = "30s" }, concurrency = 1, retry = { "1s", "1s", "1s" } })
    return shop.launch { app = app, workers = workers }
  end

  it("stops every worker, probes once per cooldown free of charge, and then lets all through", function()
    local t = start(2)
    local ids = send(t, 20)
    t:advance "5s"
    local opened_after = runs
    assert.is_true(opened_after >= 3 and opened_after <= 4)
    assert.equal("breaker", waiting(t))
    t:advance "10m"
    assert.is_true(runs - opened_after >= 19 and runs - opened_after <= 20)
    assert.same({}, t:failed())
    healthy = true
    t:advance "40s"
    for _, id in ipairs(ids) do
      assert.equal("done", t:outcome("work", id).status)
    end
    assert.is_nil(waiting(t))
  end)

  it("is shown as closed by a worker that has had no message since another one closed it", function()
    local t = shop.start(function(msg)
      return msg.attempt > 1
    end, { breaker = { failures = 1, cooldown = "30s" }, retry = { "4m" } })
    t:send("order", {})
    t:advance "5s"
    assert.equal("breaker", waiting(t))
    t.fleet.members[1].machine:pause()
    t.fleet:start(2)
    t:advance "5m"
    t.fleet.members[1].machine:resume()
    t:advance "10s"
    assert.is_nil(waiting(t))
  end)

  it("is not held open by one message that always fails", function()
    local t = start(1)
    local poison = t:send("order", { poison = true })
    t:advance "5s"
    assert.equal("breaker", waiting(t))
    healthy = true
    local good = send(t, 1)[1]
    t:advance "2m"
    assert.equal("done", t:outcome("work", good).status)
    assert.equal("failed", t:outcome("work", poison).status)
  end)

  it("is not opened by rejections", function()
    local t = start(1)
    for _ = 1, 10 do
      t:send("order", { bad = true })
    end
    t:advance "2s"
    assert.equal(10, #t:failed())
    assert.is_nil(waiting(t))
  end)
end)

describe("a pause", function()
  it("holds on every worker and through their crashes, lets running handlers end, and costs no attempts", function()
    local app = shop.app(function()
      moonpost.sleep "20s"
    end, { retry = {} })
    local t = shop.launch { app = app, workers = 2 }
    local running = send(t, 1)[1]
    t:drain()
    pause(t, true)
    local held = send(t, 1)[1]
    t:advance "1m"
    t:crash()
    t:advance "1h"
    assert.equal("done", t:outcome("work", running).status)
    assert.equal("pending", t:outcome("work", held).status)
    assert.equal("paused", waiting(t))
    pause(t, false)
    t:advance "30s"
    assert.same({ "done", 1, 1 }, shop.outcome(t, held))
  end)
end)
