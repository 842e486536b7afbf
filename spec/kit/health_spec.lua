-- The one judgement of an app's health, in the troubles that take long to bring about on real servers.

local alarm = require "moonpost.operations.alarm"
local fleet = require "moonpost.operations.fleet"
local guard = require "moonpost.app.guard"
local health = require "moonpost.operations.health"
local moonpost = require "moonpost"
local overview = require "moonpost.operations.status"
local shop = require "spec.kit.shop"

local function look(t)
  return t:run(function()
    return overview.read(guard.scope().worker, 1)
  end)
end

local function idle() end

describe("an app's health", function()
  it("names a broker's alarm, until it clears", function()
    local t = shop.start(idle)
    t.broker:block "low on memory"
    t:send("order", {})
    t:advance "3s"
    local found = look(t).health
    assert.same({ "fail", "RabbitMQ blocks publishing" }, { found.level, found.headline })
    t.broker:unblock()
    t:advance "10s"
    assert.same({ level = "ok", headline = "Everything is working", troubles = {} }, look(t).health)
  end)

  it("names an alarm that an idle app finds only by its probe", function()
    local t = shop.start(idle)
    local function probe()
      return t:run(function()
        return alarm.look(guard.scope().worker)
      end)
    end
    assert.is_false(probe())
    t.broker:block "low on disk"
    assert.is_true(probe())
    assert.equal("RabbitMQ blocks publishing", look(t).health.headline)
    t.broker:unblock()
    t:advance "3s"
    assert.equal("ok", look(t).health.level)
  end)

  it("names a missing scanner, and the send that is overdue for want of it", function()
    local t = shop.launch { app = shop.app(idle), roles = { "consumer", "failed" } }
    t:send("order", {}, { delay = "1s" })
    t:advance "20s"
    local found = look(t).health
    assert.same({ "No worker runs the scanner role", "A send is overdue" }, { found.headline, found.troubles[2].title })
  end)

  it("leaves out what only Redis knows while it is away", function()
    local t = shop.start(idle)
    t:down "redis"
    local seen = look(t)
    assert.same({ name = "work", queue = "shop.work", ready = 0, places = { ready = 0 } }, seen.consumers[2])
    assert.equal("Redis is away", seen.health.headline)
    assert.same({ 3 }, { health.rank(seen, "connection"), health.rank(seen, "outbox") })
  end)

  it("still hears from the workers while Redis is full", function()
    local t = shop.start(function()
      moonpost.sleep "25s"
    end)
    t:send("order", {})
    t:advance "2s"
    t.redis.condition = "full"
    t:advance "15s"
    local seen = look(t)
    assert.same({ "Redis is full", 1, 1 }, { seen.health.headline, #seen.health.troubles, seen.places.running })
    t.redis.condition = nil
  end)

  it("follows the last reload", function()
    local t = shop.start(idle)
    assert.has_error(function()
      t:reload { name = "another" }
    end)
    t:advance "1s"
    assert.equal("The last reload failed", look(t).health.headline)
    t:reload()
    t:advance "1s"
    assert.equal("ok", look(t).health.level)
  end)
end)

describe("each message is counted in one place", function()
  local function slow()
    moonpost.sleep "20s"
  end

  local function places(t, count, key_of)
    for id = 1, count do
      t:publish { exchange = "orders", routing_key = "order", id = id, key = key_of and key_of(id), data = {} }
    end
    t:advance "3s"
    return look(t).places
  end

  it("while some run, some are prefetched and the rest are queued", function()
    local t = shop.start(slow, { concurrency = 3, prefetch = 10 })
    assert.same({ ready = 15, parked = 0, held = 7, running = 3, retrying = 0, waiting = 0, woken = 0 }, places(t, 25))
  end)

  it("after the broker has taken back what was prefetched", function()
    local t = shop.start(slow, { concurrency = 3, prefetch = 10 })
    places(t, 25)
    t:down "rabbitmq"
    t:advance "3s"
    assert.same({ parked = 0, held = 0, running = 3, waiting = 0, woken = 0 }, look(t).places)
  end)

  it("while a batch runs", function()
    local t = shop.start(slow, { concurrency = 1, prefetch = 10, batch = { size = 4, wait = "1s" } })
    assert.same({ ready = 2, parked = 0, held = 6, running = 4, retrying = 0, waiting = 0, woken = 0 }, places(t, 12))
  end)

  it("while keys run, or are held by a failure", function()
    local t = shop.start(function(msg)
      return msg.id == "1" and msg:reject "no" or slow()
    end, { ordered = true })
    local found = places(t, 9, function(id)
      return id % 3
    end)
    assert.same({ ready = 0, parked = 6, held = 0, running = 2, retrying = 0, waiting = 0, woken = 0 }, found)
    assert.equal(1, look(t).failed.failed)
  end)
end)

it("a reload names the worker that fell silent before it answered", function()
  local t = shop.start(idle)
  local before = look(t).workers[1].id
  t:crash()
  local answers, silent = t:run(function()
    return fleet.reload(guard.scope().worker)
  end)
  assert.same({ 1, true, { before } }, { #answers, answers[1].ok, silent })
end)
