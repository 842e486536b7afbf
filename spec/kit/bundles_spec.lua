local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local IDS = { "a", "b", "c" }

local function start(more)
  return shop.launch { app = shop.app(function() end, nil, more), workers = 2 }
end

-- Sends in one turn, and gives what each send came to.
local function send_together(t)
  return t:run(function()
    local senders, results = {}, {}
    for index, id in ipairs(IDS) do
      senders[index] = moonpost.spawn(function()
        local ok, err = pcall(moonpost.send, "order", {}, { id = id })
        results[index] = ok or err.code
      end)
    end
    for _, sender in ipairs(senders) do
      sender:join()
    end
    return results
  end)
end

local function count_publishes(t, fate)
  local counts = {}
  function t.broker.fate(message)
    local id = message.routing_key == "order" and message.properties:sub(-1)
    if id then
      counts[id] = (counts[id] or 0) + 1
      return fate and fate(id, counts[id])
    end
  end
  return counts
end

local function stored(t)
  local totals = t.redis:call("HMGET", "{shop:0}:totals", "sent", "bundled")
  return { fields = t.redis:call("HLEN", "{shop:0}:outbox"), sent = totals[1] + 0, bundled = (totals[2] or 0) + 0 }
end

local function assert_all_done(t)
  for _, id in ipairs(IDS) do
    assert.same({ "done", 1, 1 }, shop.outcome(t, id))
  end
  assert.same({ fields = 0, sent = 3, bundled = 0 }, stored(t))
end

describe("sends that are accepted together", function()
  it("share one record through an outage and a crash, and are then published once each", function()
    local t = start()
    local publishes = count_publishes(t)
    t:down "rabbitmq"
    assert.same({ true, true, true }, send_together(t))
    assert.same({ fields = 1, sent = 3, bundled = 2 }, stored(t))
    t:crash()
    t:up "rabbitmq"
    t:advance "1m"
    assert.same({ a = 1, b = 1, c = 1 }, publishes)
    assert_all_done(t)
  end)

  it("leave no record once all are confirmed", function()
    local t = start()
    send_together(t)
    t:drain()
    assert_all_done(t)
  end)

  it("are published route by route, and one task's sends in their order", function()
    local routes = { order = { exchange = "orders" }, refund = { exchange = "orders", routing_key = "order" } }
    local t, published = start { routes = routes }, {}
    function t.broker.fate(message)
      published[#published + 1] = message.routing_key == "order" and message.body or nil
    end
    t:run(function()
      local senders = {}
      for index, route in ipairs { "order", "refund", "order", "refund" } do
        senders[index] = moonpost.spawn(moonpost.send, route, tostring(index))
      end
      for _, sender in ipairs(senders) do
        sender:join()
      end
      for index, route in ipairs { "refund", "order", "refund" } do
        moonpost.send(route, tostring(4 + index))
      end
    end)
    t:advance "1s"
    assert.same({ "1", "3", "2", "4", "5", "6", "7" }, published)
  end)

  it("are not published again because one of them is refused", function()
    local t = start()
    local publishes = count_publishes(t, function(id, count)
      return id == "b" and count < 3 and "nack" or nil
    end)
    send_together(t)
    t:advance "500ms"
    assert.same({ fields = 1, sent = 3, bundled = 0 }, stored(t))
    t:advance "1h"
    assert.same({ a = 1, b = 3, c = 1 }, publishes)
    assert_all_done(t)
  end)

  it("each count against the outbox's limit", function()
    local t = start { limits = { outbox = 5 } }
    t:down "rabbitmq"
    assert.same({ true, true, true }, send_together(t))
    assert.same({ true, true, "limit" }, send_together(t))
    assert.same({ fields = 3, sent = 5, bundled = 2 }, stored(t))
  end)

  it("reach the failed store with their bytes when their record is damaged", function()
    local t = start()
    t:down "rabbitmq"
    send_together(t)
    local token = t.redis:call("HKEYS", "{shop:0}:outbox")[1]
    t.redis:call("HSET", "{shop:0}:outbox", token, "not a bundle, and longer than its sizes")
    t:up "rabbitmq"
    t:advance "1m"
    local bodies = {}
    for index, failure in ipairs(t:failed()) do
      bodies[index] = failure.body
    end
    assert.same({ 3, "not a bundle, and longer th" }, { #bodies, table.concat(bodies) })
    assert.same({ fields = 0, sent = 3, bundled = 0 }, stored(t))
  end)
end)
