local Shop = require "spec.e2e.shop"
local support = require "spec.support"

describe("a consumer", function()
  it("commits a message once, with its staged writes and sends", function()
    local shop = Shop.new {
      handler = 'msg:send("next", msg.data)',
      routes = 'next = { exchange = "$APP" }',
      consumers = [[after = { exchange = "$APP", bind = "next", handler = function(msg)
        msg:write("RPUSH", "$APP:followed", msg.body)
      end }]],
    }
    local worker = shop:start()
    shop:send("a", '{"n":1}')
    shop:expect("followed", { '{"n":1}' })
    shop:send("a", '{"n":2}')
    support.eventually(function()
      return shop:status().consumers[2].duplicate == 1
    end)
    shop:finish(worker)
    shop:expect("runs", { "a" })
    shop:expect("done", { "a" })
    shop:expect("followed", { '{"n":1}' })
  end)

  it("tells one id apart by routing key, and takes Spring's id", function()
    local shop = Shop.new { consumer = 'bind = "#"' }
    local worker = shop:start()
    shop.broker:publish(shop.name, "created", "{}", { message_id = "42" })
    shop.broker:publish(shop.name, "paid", "{}", { message_id = "42" })
    for _ = 1, 2 do
      shop:publish("{}", { headers = { spring_returned_message_correlation = "spring" } })
    end
    support.eventually(function()
      return shop:status().consumers[1].duplicate == 1
    end)
    shop:finish(worker)
    shop:expect("done", { "42", "42", "spring" })
  end)

  it("retries through a wait queue, dropping what a failed attempt staged", function()
    local shop = Shop.new {
      consumer = 'retry = { "50ms", "50ms" }',
      handler = [[
        redis("RPUSH", "$APP:seen", msg.attempt .. " " .. msg.routing_key .. " " .. msg.body)
        if msg.attempt == 1 then error "boom" elseif msg.attempt == 2 then return nil, "not yet" end
      ]],
    }
    local worker = shop:start()
    shop:send("a", '{"b": 1.50,  "a":[]}')
    shop:expect("done", { "a" })
    shop:finish(worker)
    local body = ' job {"b": 1.50,  "a":[]}'
    shop:expect("seen", { 1 .. body, 2 .. body, 3 .. body })
    assert.equal(0, (shop.broker:depth(shop.name .. ".work.wait.50ms")))
    assert.matches("boom[^\n]*consumer=work id=a", worker:log())
  end)

  it("lets a short wait overtake a long one", function()
    local shop = Shop.new {
      consumer = 'retry = { "50ms", "1h" }',
      handler = 'if msg.id == "slow" or msg.attempt == 1 then error "boom" end',
    }
    shop:start()
    shop:send "slow"
    support.eventually(function()
      return shop.broker:depth(shop.name .. ".work.wait.1h") == 1
    end)
    shop:send "quick"
    shop:expect("done", { "quick" })
  end)

  it("honours reject, retry and timeout, even under pcall", function()
    local shop = Shop.new {
      consumer = 'retry = { "1h" }, timeout = "1s"',
      handler = [[
        if msg.id == "reject" then pcall(msg.reject, msg, "no address") end
        if msg.attempt == 1 then pcall(msg.retry, msg, "20ms", "later") end
        if msg.id == "timeout" then pcall(moonpost.sleep, "1h") end
      ]],
    }
    local worker = shop:start()
    for _, id in ipairs { "reject", "retry", "timeout" } do
      shop:send(id)
    end
    local failures = shop:failures(2)
    assert.same(
      { "reject", 1, "timeout", 2 },
      { failures[1].id, failures[1].attempts, failures[2].id, failures[2].attempts }
    )
    assert.matches("no address", failures[1].error)
    assert.matches("timed out after 1s", failures[2].error)
    shop:expect("done", { "retry" })
    shop:finish(worker)
  end)

  it("runs as many at once as its concurrency, and no more", function()
    local shop = Shop.new {
      consumer = "concurrency = 3",
      handler = [[
        local state = moonpost.state
        state.now = (state.now or 0) + 1
        assert(state.now <= 3, "too many at once")
        hold()
        state.now = state.now - 1
      ]],
    }
    local ids, lines = Shop.numbered(20)
    shop:ok("send", "job", "--id-field", "n", { input = lines })
    shop:start()
    support.eventually(function()
      return #shop:list "runs" == 3
    end)
    shop:release()
    shop:expect("done", ids)
    shop:expect("runs", ids)
  end)

  it("renews its lease, so that a copy waits for a slow handler", function()
    local shop = Shop.new { consumer = 'lease = "1500ms"', handler = 'moonpost.sleep "2500ms"' }
    local first, second = shop:start(), shop:start()
    for _ = 1, 4 do
      shop:publish("{}", { message_id = "a" })
    end
    support.eventually(function()
      return shop:status().consumers[1].duplicate == 3
    end)
    assert.equal(0, first:stop())
    shop:finish(second)
    shop:expect("runs", { "a" })
  end)

  it("does not count the large bodies that it has prefetched against a handler's memory", function()
    local shop = Shop.new {
      handler = 'hold(); assert(#("x"):rep(1000000) > 0)',
      consumer = "retry = {}, concurrency = 1, prefetch = 20,",
      app = 'limits = { memory = "12MiB" },',
    }
    local worker, ids = shop:start(), Shop.numbered(20)
    for _, id in ipairs(ids) do
      shop:publish(("x"):rep(1000000), { message_id = id })
    end
    shop:release()
    shop:expect("done", ids)
    shop:finish(worker)
  end)

  it("frees its done marks after the dedupe window", function()
    local shop = Shop.new { consumer = 'dedupe = "1s"' }
    local function marks()
      return #shop.redis("KEYS", "{" .. shop.name .. ":*done:*")
    end
    shop:start("--roles", "consumer")
    shop:send "a"
    shop:expect("done", { "a" })
    assert.equal(1, marks())
    shop:start("--roles", "scanner")
    support.eventually(function()
      return marks() == 0
    end)
    shop:send "a"
    shop:expect("done", { "a", "a" })
  end)

  it("ignores a foreign x-death, and republishes nothing that the broker would act on", function()
    local shop = Shop.new { consumer = 'retry = { "50ms", "50ms" }', handler = 'error "boom"' }
    local worker = shop:start()
    local death = { count = 99, queue = shop.name .. ".work", reason = "expired", exchange = "" }
    shop:publish("{}", { message_id = "a", user_id = "guest", headers = { ["x-death"] = { death }, mine = "kept" } })
    local failure = shop:failures(1)[1]
    shop:finish(worker)
    shop:expect("runs", { "a", "a", "a" })
    assert.equal("kept", failure.headers.mine)
    assert.is_nil(failure.properties.user_id)
  end)

  it("keeps large ids apart, and JSON's values and shapes", function()
    local shop = Shop.new { handler = 'msg:write("RPUSH", "$APP:again", moonpost.json.encode(msg.data))' }
    local ids, lines = { "9007199254740992", "9007199254740993" }, {}
    for index, id in ipairs(ids) do
      lines[index] = ('{"a":[],"b":{},"c":null,"d":199.99,"id":%s}'):format(id)
    end
    shop:start()
    shop:ok("send", "job", "--id-field", "id", { input = table.concat(lines, "\n") })
    shop:expect("done", ids)
    shop:expect("again", lines)
  end)
end)
