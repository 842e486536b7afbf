local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local function app(route, handler)
  route = route or {}
  route.exchange, route.delivery, route.check_after = "orders", "check", { "1m", "2m", "4m" }
  return shop.app(handler or function() end, nil, { routes = { order = route } })
end

local function minutes(t, start)
  local found = {}
  for index, sent in ipairs(t:sent "order") do
    found[index] = math.floor((sent.time - start) / 60 + 0.5)
  end
  return found
end

local function transact(t, fn)
  return pcall(t.run, t, function()
    return moonpost.transaction("order", 1, fn)
  end)
end

describe("check delivery", function()
  it("sends once when the receipt comes, and a failed message has a receipt too", function()
    local t = shop.launch {
      app = app(nil, function(msg)
        return msg.data.bad and msg:reject "bad" or nil
      end),
    }
    t:send("order", {})
    t:send("order", { bad = true })
    t:advance "1h"
    assert.same({ 2, 1, "consume" }, { #t:sent "order", #t:failed(), t:failed()[1].stage })
  end)

  it("resends at each check but the last, fails at that, and recovers through a replay", function()
    local t = shop.launch { app = app { expect = { "shop.work", "crm.contacts" } }, workers = 2 }
    local start, id = t:time(), t:send("order", { n = 1 })
    t:advance "6m"
    assert.same({ { 0, 1, 3 }, {} }, { minutes(t, start), t:failed() })
    t:advance "1h"
    local failures = t:failed()
    assert.same({ 1, "check", { n = 1 } }, { #failures, failures[1].stage, failures[1].data })
    t:stand_in "order"
    t:replay("order", id)
    t:advance "1h"
    assert.same({ {}, 1, { "done", 1, 1 } }, { t:failed(), #t:failed { status = "success" }, shop.outcome(t, id) })
  end)

  it("resends what the hook returns, and its own copy if the hook has nothing", function()
    local answers = { { n = 2 }, moonpost.ROLLED_BACK }
    local function resend()
      return table.remove(answers, 1) or moonpost.ROLLED_BACK
    end
    local t = shop.launch { app = app { resend = resend, expect = { "crm.contacts" } } }
    t:send("order", { n = 1 }, { headers = { tenant = "acme" } })
    t:advance "1h"
    local sent = t:sent "order"
    assert.same({ 2, "acme", 1 }, { sent[2].data.n, sent[2].headers.tenant, sent[3].data.n })
    assert.equal("check", t:failed()[1].stage)
  end)

  it("still has the receipts for a second copy of a check that comes as late as the last one could", function()
    local long = app()
    long.routes.order.check_after = { "1m", "12h" }
    local t, check = shop.launch { app = long }, nil
    function t.broker.fate(message)
      check = check or (message.routing_key == "shop.checks.wait.1m" and message.body or nil)
    end
    t:send("order", {})
    t:advance "12h"
    t:publish { queue = "shop.checks", body = check }
    t:advance "13h"
    assert.same({ 1, {} }, { #t:sent "order", t:failed() })
  end)

  it("checks a delayed send from when it is due", function()
    local t = shop.launch { app = app { expect = { "crm.contacts" } } }
    local start = t:time()
    t:send("order", {}, { delay = "10m" })
    t:advance "1h"
    assert.same({ 10, 11, 13 }, minutes(t, start))
  end)

  it("resends nothing for an outage of the sender's Redis that outlasts the checks", function()
    local t = shop.launch { app = app { expect = { "crm.contacts" } } }
    t:stand_in "order"
    t:down "redis"
    -- More than a checker fetches at once, so that the receipts which matter are still in the queue.
    for _ = 1, 1000 do
      t:publish { queue = "shop.receipts", body = '{"consumer": "x.y", "receipts": [{"route": "order", "id": "0"}]}' }
    end
    for _ = 1, 20 do
      t:send("order", {})
    end
    t:advance "1h"
    t:up "redis"
    t:advance "1h"
    assert.same({ 20, {} }, { #t:sent "order", t:failed() })
  end)

  it("keeps a receipt that it cannot read, and carries on", function()
    local t = shop.launch { app = app() }
    t:publish { queue = "shop.receipts", body = '{"consumer": "x.y", "receipts": [{"id": 1}]}' }
    t:send("order", {})
    t:advance "1h"
    assert.same({ 1, 1 }, { #t:sent "order", #t:failed { error = "receipt 1 has no" } })
  end)
end)

describe("moonpost.transaction", function()
  for outcome, resend in pairs {
    ["returned nil"] = function() end,
    ["the database is away"] = function()
      error "the database is away"
    end,
  } do
    it("goes to the failed store when at the last check its hook says: " .. outcome, function()
      local t = shop.launch { app = app { resend = resend } }
      assert.is_false(transact(t, error))
      t:advance "1h"
      assert.same({ {}, 1 }, { t:sent "order", #t:failed { error = outcome } })
    end)
  end

  it("asks again after ROLLED_BACK, so a commit that shows late still arrives", function()
    local answers = { moonpost.ROLLED_BACK, { n = 1 } }
    local t = shop.launch {
      app = app {
        resend = function()
          return table.remove(answers, 1)
        end,
      },
    }
    transact(t, error)
    t:advance "1h"
    assert.same({ { "done", 1, 1 }, {} }, { shop.outcome(t, 1), t:failed() })
  end)

  it("does not run the commit while the broker is away, and does not fail after it", function()
    local commits = 0
    local t = shop.launch { app = app {
      resend = function()
        return { n = 1 }
      end,
    } }
    local function commit()
      commits = commits + 1
      t.broker:down()
      return { n = 1 }
    end
    assert.same({ true, "1" }, { transact(t, commit) })
    assert.is_false(transact(t, commit))
    t:up "rabbitmq"
    t:advance "1h"
    assert.same({ 1, { "done", 1, 1 }, {} }, { commits, shop.outcome(t, 1), t:failed() })
  end)
end)
