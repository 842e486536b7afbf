-- The one judgement of an app's health, in the troubles that take long to bring about on real servers.

local fleet = require "moonpost.operations.fleet"
local guard = require "moonpost.app.guard"
local health = require "moonpost.operations.health"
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
    assert.same({ name = "work", queue = "shop.work", ready = 0 }, seen.consumers[2])
    assert.equal("Redis is away", seen.health.headline)
    assert.same({ 3 }, { health.rank(seen, "connection"), health.rank(seen, "outbox") })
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

it("a reload names the worker that fell silent before it answered", function()
  local t = shop.start(idle)
  local before = look(t).workers[1].id
  t:crash()
  local answers, silent = t:run(function()
    return fleet.reload(guard.scope().worker)
  end)
  assert.same({ 1, true, { before } }, { #answers, answers[1].ok, silent })
end)
