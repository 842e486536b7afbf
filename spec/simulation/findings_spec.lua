-- Rare interleavings that the simulation has found, each made to happen without a seed.

local moonpost = require "moonpost"
local scripts = require "moonpost.ledger.scripts"
local testing = require "moonpost.testing"

local t

local function start(route, handler, workers)
  route.exchange = "shop"
  local consumer = { exchange = "shop", bind = "#", handler = handler or function() end, lease = "1s" }
  t = testing.start {
    app = { name = "shop", routes = { order = route }, consumers = { billing = consumer } },
    workers = workers,
  }
end

local function refuse_all_but_failures(message)
  return message.routing_key ~= "shop.failed" and "nack" or nil
end

after_each(function()
  t:stop()
end)

it("keeps a workflow's journal when its replay is discarded on the way", function()
  local broken = true
  start({}, function(msg)
    msg:write("INCR", "begun")
    msg:sleep("rest", "1s")
    return not broken or msg:reject "broken"
  end)
  t:send("order", {}, { id = 1 })
  t:advance "5s"
  function t.world.transit(link, item)
    return link.protocol == "amqp" and item[1] == "basic.publish" and 1 or nil
  end
  t:replay("billing", 1)
  local worker = t.fleet.members[1].worker
  worker.loop:spawn(function()
    assert(worker.failures:discard(t:failed({ status = "replaying" })[1]))
  end)
  t:advance "10s"
  broken = false
  t:replay("billing", 1)
  t:advance "10s"
  assert.same({ "done", "1" }, { t:outcome("billing", 1).status, t.redis:call("GET", "begun") })
end)

it("does not run the steps of a message that is committed between its claim and the look at its history", function()
  local charges, stalled = 0, false
  start({}, function(msg)
    msg:step("charge", function()
      charges = charges + 1
    end)
  end, 2)
  function t.world.transit(link, item)
    if item[2] == scripts.commit.sha and not stalled then
      stalled = true
      link.machine:pause()
      return 3
    end
    return item[2] == scripts.inspect.sha and 2 or nil
  end
  t.redis:call("SCRIPT", "LOAD", scripts.commit.source)
  t.broker.fate = function()
    return "duplicate"
  end
  t:send("order", {}, { id = 1 })
  t:advance "10s"
  assert.equal(1, charges)
  assert.equal("done", t:outcome("billing", 1).status)
end)

for name, data in pairs { ["is refused"] = {}, ["cannot be sent"] = { print } } do
  it("delivers a transaction that outlasts its checks, and whose data then " .. name, function()
    local row
    start {
      delivery = "check",
      check_after = { "1s", "1s" },
      resend = function()
        return row or moonpost.ROLLED_BACK
      end,
    }
    t:run(function()
      moonpost.transaction("order", 1, function()
        moonpost.sleep "5s"
        row, t.broker.fate = {}, refuse_all_but_failures
        return data
      end)
    end)
    t.broker.fate = nil
    t:advance "1m"
    assert.equal("done", t:outcome("billing", 1).status)
  end)
end

it("lists a failed check as failed again when the broker refuses its replay", function()
  start { delivery = "check", check_after = { "1s" } }
  t.broker.fate = function(message)
    return message.exchange == "shop" and "purge" or nil
  end
  t:send("order", {}, { id = 1 })
  t:advance "1m"
  t.broker.fate = refuse_all_but_failures
  t:replay("order", 1)
  t:advance "1m"
  local failures = t:failed()
  assert.same({ 1, "check", "failed" }, { #failures, failures[1].stage, failures[1].status })
end)

it("charges a return to its own message, and not to another with the same body", function()
  start { retry = {} }
  t.broker.fate = function(message)
    return message.exchange == "shop" and message.properties:find "unlucky" and "return" or nil
  end
  t:run(function()
    moonpost.spawn(moonpost.send, "order", {}, { id = "unlucky" })
    moonpost.spawn(moonpost.send, "order", {}, { id = "other" }):join()
  end)
  t:advance "1m"
  local failures = t:failed()
  assert.same({ 1, "unlucky" }, { #failures, failures[1].id })
end)

it("does not pass a wait that another run has begun between its claim and the look at its history", function()
  local failed, frozen
  start({}, function(msg)
    if not failed then
      failed = true
      msg:retry "1s"
    end
    msg:sleep("rest", "1h")
    msg:write("INCR", "woken")
  end, 2)
  t.redis:call("SCRIPT", "LOAD", scripts.inspect.source)
  function t.world.transit(link, item)
    if item[2] == scripts.inspect.sha and not frozen then
      frozen = link.machine
      frozen:pause()
      t.world:after(6, frozen.resume, frozen)
      for _ = 1, 2 do -- One of these copies reaches the other worker.
        t:publish { exchange = "shop", routing_key = "order", id = "1", data = {} }
      end
      return 3
    end
  end
  t:send("order", {}, { id = 1 })
  t:advance "1m"
  assert.same({ "waiting", 0 }, { t:outcome("billing", 1).status, t.redis:call("EXISTS", "woken") })
end)

it("sends a replay to its consumer's present queue if the one that it was addressed to is gone", function()
  local broken = true
  local function handler(msg)
    return not broken or msg:reject "broken"
  end
  start({}, handler)
  t:send("order", {}, { id = 1 })
  t:drain()
  function t.broker.fate(message)
    return message.routing_key == "shop.billing" and "return" or nil
  end
  broken = false
  t:replay("billing", 1)
  local moved = { exchange = "shop", bind = "#", queue = "shop.billing-2", handler = handler }
  t:reload { name = "shop", routes = { order = { exchange = "shop" } }, consumers = { billing = moved } }
  t:advance "1m"
  assert.equal("done", t:outcome("billing", 1).status)
end)
