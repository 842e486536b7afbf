local Shop = require "spec.e2e.shop"
local support = require "spec.support"

describe("a producer", function()
  it("publishes persistently, with id, type and headers, and forgets the record on the confirm", function()
    local shop = Shop.new()
    local sent = shop:exec 'print(moonpost.send("job", { n = 1 }, { headers = { h = 2 }, wait = "confirm" }))'
    local message = shop.broker:get(shop.name .. ".work")
    assert.equal('{"n":1}', message.body)
    message.properties.headers["x-delivery-count"] = nil
    assert.same({
      message_id = sent.stdout:match "%S+",
      content_type = "application/json",
      delivery_mode = 2,
      headers = { h = 2 },
    }, message.properties)
    local status = shop:status()
    assert.same({ 1, 0 }, { status.sent, status.outbox.records })
  end)

  it("delivers a delayed send when it is due, unless it is cancelled", function()
    local shop = Shop.new { handler = 'assert(moonpost.time() >= msg.data.due - 0.002, "early")' }
    local worker = shop:start()
    shop:exec [[
      local due = moonpost.time() + 0.5
      moonpost.send("job", { due = due }, { id = "delay", delay = "500ms" })
      moonpost.send("job", { due = due }, { id = "at", at = due })
      moonpost.send("job", {}, { id = "kept", delay = "1h" })
      moonpost.send("job", {}, { id = "cancelled", delay = "1h" })
      assert(moonpost.cancel("job", "cancelled") == true)
      assert(moonpost.cancel("job", "cancelled") == false)
    ]]
    shop:expect("done", { "at", "delay" })
    shop:finish(worker)
    shop:expect("runs", { "at", "delay" })
    assert.equal(1, shop:status().outbox.delayed)
  end)

  it("keeps a message that no queue takes, fails it after its retries, and replays it", function()
    local shop = Shop.new { route = 'routing_key = "unbound", retry = { "20ms", "20ms" }' }
    assert.matches("^queued a", shop:send("a").stdout)
    assert.equal(1, shop:status().outbox.records)
    local worker = shop:start()
    local failure = shop:failures(1)[1]
    assert.same({ "a", "publish", 3 }, { failure.id, failure.stage, failure.attempts })
    assert.matches("NO_ROUTE", failure.error)

    shop.broker:call("queue.bind", { queue = shop.name .. ".work", exchange = shop.name, routing_key = "unbound" })
    shop:ok("failed", "replay", "a")
    shop:failures(1, "success")
    shop:expect("done", { "a" })
    shop:finish(worker)
  end)

  it("keeps a message that the broker nacks until there is room", function()
    local shop = Shop.new {
      consumer = 'queue_type = "classic", arguments = { ["x-max-length"] = 1, ["x-overflow"] = "reject-publish" }',
      route = 'retry = { "100ms", "1s", "2s", "4s", "8s" }',
    }
    assert.matches("^sent a", shop:send("a").stdout)
    assert.matches("^queued b", shop:send("b").stdout)
    local worker = shop:start()
    shop:expect("done", { "a", "b" })
    shop:finish(worker)
  end)

  it("queues while the broker is away, and five scanners then claim each record once", function()
    local shop, link = Shop.new(), support.proxy(support.servers.amqp_url())
    local away = { MOONPOST_AMQP_URL = link.url }
    link:cut()
    assert.matches("^queued 100", shop:ok("send", "job", { input = ("{}\n"):rep(100), env = away }).stdout)
    local scanners = {}
    for index = 1, 5 do
      scanners[index] = shop:spawn("run", "--roles", "scanner", { env = away })
    end
    for _, scanner in ipairs(scanners) do
      scanner:await "warn"
    end
    link:restore()
    support.eventually(function()
      return shop:status().outbox.records == 0
    end)
    for _, scanner in ipairs(scanners) do
      assert.equal(0, scanner:stop())
    end
    assert.equal(100, (shop.broker:depth(shop.name .. ".work")))
  end)

  it("gives ids that do not collide among producers that start together", function()
    local shop, producers, seen, count = Shop.new(), {}, {}, 0
    local script = shop:script 'for _ = 1, 25 do print(moonpost.send("job", {}, { delay = "1h" })) end'
    shop:ok "declare"
    for index = 1, 4 do
      producers[index] = shop:spawn("exec", script)
    end
    for _, producer in ipairs(producers) do
      assert.equal(0, producer:wait())
      for id in producer:output():gmatch "%S+" do
        count, seen[id] = count + (seen[id] and 0 or 1), true
      end
    end
    assert.equal(100, count)
  end)

  it("refuses a send past the limits on body, id, nesting and outbox, and keeps what it had accepted", function()
    local shop = Shop.new { app = "limits = { outbox = 2 }" }
    local printed = shop
      :exec([[
      local function try(data, id)
        local ok, err = pcall(moonpost.send, "job", data, { id = id, delay = "1h" })
        print(ok and "accepted" or err.code .. ": " .. err.message)
      end
      local deep = {}
      for _ = 1, 64 do deep = { deep } end
      try(("x"):rep((8 << 20) + 1))
      try({}, ("i"):rep(256))
      try(deep)
      for _ = 1, 3 do try({}, ("i"):rep(255)) end
    ]]).stdout
      :gmatch "[^\n]+"
    for _, wanted in ipairs { "^limit: .*body", "id.*255", "64", "^accepted", "^accepted", "^limit: .*outbox" } do
      assert.matches(wanted, printed())
    end
    assert.equal(2, shop:status().outbox.delayed)
  end)
end)
