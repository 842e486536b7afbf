local Fleet = require "moonpost.testing.fleet"
local moonpost = require "moonpost"
local overview = require "moonpost.operations.status"
local shop = require "spec.kit.shop"

-- The kit skips an idle worker's polls, so time passes in steps, in each of which the scanner searches once.
local function pass(t, span, steps)
  for _ = 1, steps or 1 do
    t:advance(span)
    t:advance "4s"
  end
end

local function status(t)
  return t.fleet:call(1, function(worker)
    return overview.read(worker, 1)
  end)
end

local function work(t)
  return status(t).consumers[2]
end

local function reports(t, words)
  local found = {}
  for _, entry in ipairs(t.logs) do
    found[#found + 1] = entry.message:find(words or "a retry never came back", 1, true) and entry or nil
  end
  return found
end

local function message_keys(t)
  local found = {}
  for _, kind in ipairs { "claims", "notes", "lost", "failure", "outbox" } do
    local keys = t.redis:call("KEYS", "{shop:0}:" .. kind .. ":*")
    table.move(keys, 1, #keys, #found + 1, found)
  end
  return found
end

-- Each message finishes a step, fails once, and waits for its retry.
local function retrying(count, consumer)
  local charges = {}
  local t = shop.start(function(msg)
    msg:step("charge", function()
      charges[#charges + 1] = msg.id
    end)
    assert(msg.attempt > 1, "the gateway is down")
  end, consumer)
  for id = 1, count do
    t:send("order", {}, { id = id })
  end
  t:advance "1s"
  return t, charges
end

local function purge(t, queue)
  t.broker:queue(queue or "shop.work.wait.10s"):purge()
end

describe("retries that the broker has dropped", function()
  it("are reported once, and freed much later", function()
    local t = retrying(20)
    purge(t)
    pass(t, "6m", 3)
    assert.same({ 20, 20, "lost" }, { #reports(t), work(t).lost, t:outcome("work", 7).status })
    assert.matches("^%d+$", reports(t)[1].id)
    assert.matches("the gateway is down", reports(t)[1].last_error)
    pass(t, "6d")
    assert.equal(22, #message_keys(t))
    pass(t, "2d")
    assert.same({ {}, 20, 0 }, { message_keys(t), #reports(t), work(t).lost })
  end)

  it("keep their steps for when they are sent again", function()
    local t, charges = retrying(1)
    purge(t)
    pass(t, "6m")
    assert.equal(1, work(t).lost)
    t:send("order", {}, { id = 1 })
    pass(t, "6m")
    assert.same({ { "1" }, 0, {} }, { charges, work(t).lost, message_keys(t) })
  end)

  it("are found while other retries wait, but are not freed then", function()
    local t = retrying(1)
    purge(t)
    t:reload(shop.app(function(msg)
      msg:retry "300d"
    end))
    t:send("order", {}, { id = "other" })
    pass(t, "7m")
    assert.equal(0, #reports(t))
    pass(t, "7m")
    assert.equal(1, #reports(t))
    pass(t, "9d")
    assert.equal("lost", t:outcome("work", 1).status)
  end)

  it("are found after their consumer is removed, once its queue is gone too", function()
    local t = retrying(2)
    local app = shop.app(function() end)
    app.consumers.work = nil
    t:reload(app)
    pass(t, "9d", 2)
    assert.equal(0, #reports(t))
    t.broker:delete_queue "shop.work"
    pass(t, "9d", 2)
    assert.same({ 2, {} }, { #reports(t), message_keys(t) })
  end)
end)

describe("a retry that is only late is left alone", function()
  it("while its consumer is paused", function()
    local t, charges = retrying(1)
    t.redis:call("SADD", "{shop:0}:paused", "work")
    pass(t, "9d", 3)
    t.redis:call("SREM", "{shop:0}:paused", "work")
    t:advance "5s"
    assert.same({ 0, "done", { "1" } }, { #reports(t), t:outcome("work", 1).status, charges })
  end)

  it("while a worker holds it behind a slow handler", function()
    local t = shop.start(function(msg)
      moonpost.sleep(msg.id == "slow" and "20m" or "0s")
      assert(msg.id == "slow" or msg.attempt > 1)
    end, { concurrency = 1, timeout = "1h" })
    t:send("order", {}, { id = "late" })
    t:send("order", {}, { id = "slow" })
    t:advance "21m"
    assert.same({ 0, "done" }, { #reports(t), t:outcome("work", "late").status })
  end)

  it("while a frozen worker, which no longer reports, may hold it", function()
    local t = retrying(1)
    purge(t)
    local other = Fleet.new(t.world, t.fleet.options)
    local member = other:start(1)
    other:await(10)
    member.worker.presence.beat = function() end
    pass(t, "6m", 2)
    assert.equal(0, #reports(t))
    other:kill()
    pass(t, "6m")
    assert.equal(1, #reports(t))
  end)
end)

describe("the claim of a message without an id whose worker died", function()
  it("is freed, and not called lost", function()
    local t = shop.start(function()
      moonpost.sleep "2s"
    end)
    t:publish { exchange = "orders", routing_key = "order", data = {} }
    t:advance "1s"
    t:crash()
    pass(t, "6m", 2)
    assert.same({ "{shop:0}:claims:work" }, message_keys(t))
    pass(t, "8d")
    assert.same({ {}, 0 }, { message_keys(t), #reports(t) })
  end)
end)

describe("a replay whose copy is lost", function()
  it("turns `failed` again, and keeps its steps however long", function()
    local t, charges = retrying(1, { retry = {} })
    t.redis:call("SADD", "{shop:0}:paused", "work")
    t:advance "3s"
    t:replay("work", 1)
    t:advance "1s"
    purge(t, "shop.work")
    t.redis:call("SREM", "{shop:0}:paused", "work")
    pass(t, "6m", 2)
    assert.equal("failed", t:failed()[1].status)
    assert.matches("^its replay never came back; before: .*gateway", t:failed()[1].error)
    pass(t, "9d", 2)
    t:replay("work", 1)
    t:advance "1s"
    assert.same({ 2, { "1" } }, { t:outcome("work", 1).runs, charges })
  end)

  it("does so for a send whose check is lost", function()
    local app = shop.app(function() end)
    app.routes.order = { exchange = "orders", delivery = "check", check_after = { "5s" }, expect = { "other.work" } }
    local t = shop.launch { app = app }
    t:send("order", {}, { id = "a" })
    t:advance "10s"
    t:replay("order", "a")
    t:advance "1s"
    purge(t, "shop.checks.wait.5s")
    pass(t, "6m")
    assert.equal("failed", t:failed()[1].status)
  end)
end)

describe("retries that wait in the ledger", function()
  it("count as retrying, and neither as the outbox's nor against its limit", function()
    local t = shop.start(function(msg)
      return msg.attempt > 1 or msg:retry "7m"
    end, {}, { limits = { outbox = 2 } })
    for id = 1, 5 do
      t:send("order", {}, { id = id })
      t:advance "1s"
    end
    assert.same({ 5, { records = 0, delayed = 0, keyed = 0 } }, { work(t).retrying, status(t).outbox })
    t:advance "8m"
    assert.same({ 0, 5, {} }, { work(t).retrying, work(t).done, message_keys(t) })
  end)
end)

it("reports a lost retry although the breaker is open, and no message comes to close it", function()
  local t = shop.start(function()
    error "the gateway is down"
  end, { breaker = { failures = 1 } })
  t:send("order", {})
  t:drain()
  t.broker:queue("shop.work.wait.10s"):purge()
  pass(t, "6m", 3)
  assert.same({ "breaker", 1 }, { work(t).waiting, #reports(t) })
end)
