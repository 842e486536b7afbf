-- Keys on real servers, from the command line and over HTTP.

local Shop = require "spec.e2e.shop"
local admin = require "spec.support.admin"
local support = require "spec.support"

local function await_done(shop, wanted, seconds)
  support.eventually(function()
    assert.same(wanted, shop:list "done")
  end, "the commits, in order", seconds)
end

describe("an ordered consumer", function()
  it("keeps the order through a retry and `kill -9`, with two workers", function()
    local shop = Shop.new {
      consumer = 'ordered = true, retry = { "100ms" }, lease = "1s"',
      handler = [[
        assert(msg.id ~= "2" or msg.attempt > 1, "not yet")
        if msg.id == "4" and redis("SETNX", "$APP:holder", os.getenv "WORKER") == 1 then hold() end]],
    }
    local workers = { a = shop:start { env = { WORKER = "a" } }, b = shop:start { env = { WORKER = "b" } } }
    local ids, lines = Shop.numbered(8)
    local sent = shop:json("send", "job", "--key", "A", "--id-field", "n", "--json", { input = lines })
    assert.same({ accepted = 8, refused = 0, queued = 0, status = "sent" }, sent)
    local holder = support.eventually(function()
      return shop.redis("GET", shop.name .. ":holder")
    end, "a handler to hold")
    workers[holder]:kill()
    shop:send("9", "{}", "--key", "A")
    ids[9] = "9"
    await_done(shop, ids)
  end)

  it("admits nothing past a frozen reader's messages, and then keeps the order", function()
    local shop = Shop.new {
      env = { MOONPOST_AMQP_URL = support.servers.amqp_url() .. "?heartbeat=1" },
      consumer = 'ordered = true, lease = "1s", prefetch = 4',
    }
    local reader, ids = shop:start(), Shop.numbered(12)
    support.eventually(function()
      return select(2, shop.broker:depth(shop.name .. ".work")) == 1
    end, "a reader")
    shop:start()
    reader:signal "STOP"
    support.cleanup(function()
      reader:kill()
    end)
    for _, id in ipairs(ids) do
      shop:publish("{}", { message_id = id, headers = { ["x-moonpost-key"] = 7 } })
    end
    await_done(shop, ids)
  end)

  it("leaves the rest in the queue at `max_parked`, and keeps their order past a killed reader", function()
    local shop = Shop.new {
      consumer = 'ordered = true, lease = "1s", prefetch = 4, max_parked = { count = 5 }',
      handler = "hold()",
    }
    local reader, ids = shop:start(), Shop.numbered(30)
    for _, id in ipairs(ids) do
      shop:publish("{}", { message_id = id, headers = { ["x-moonpost-key"] = "A" } })
    end
    reader:await "the limit of parked messages is reached"
    local successor = shop:start()
    reader:kill()
    successor:await "the limit of parked messages is reached"
    assert.is_true(shop.broker:depth(shop.name .. ".work") >= 10)
    shop:release()
    await_done(shop, ids)
  end)

  it("takes over a queue that exists, with another sender's messages, and an operator frees a held key", function()
    local shop = Shop.new()
    shop:ok "declare"
    for n = 1, 3 do
      shop:publish('{"order":"月 1"}', { message_id = "m" .. n })
    end
    shop:publish("not JSON", { message_id = "broken" })
    shop:edit {
      consumer = "ordered = true, key = function(msg) return msg.data.order end",
      handler = 'if msg.id == "m2" then msg:reject "no such order" end',
    }
    local worker = shop:start { env = { MOONPOST_ADMIN = "127.0.0.1:0" } }
    local url = worker:await "the dashboard is at (http://[^/]+)/"
    local held = support.eventually(function()
      local line = select(2, admin.http("GET", url .. "/api/keys")).lines[1].lines[1]
      return line.held_by.id and line
    end, "a held key")
    assert.same({ "月 1", 2, "m2" }, { held.key, held.length, held.held_by.id })
    assert.matches("work +月 1 +2 +held by m2: .*no such order", shop:ok("status").stdout)
    assert.matches('key "月 1" has 2 messages in its line; the failure of m2', shop:ok("trace", "m3").stdout)
    assert.matches('message "m2" holds key "月 1"', shop:run("doctor").stdout)
    assert.matches('moonpost_held_keys{[^}]*"work"} 1', (select(2, admin.http("GET", url .. "/metrics"))))

    assert.equal(
      202,
      (admin.http("POST", url .. "/api/send/job?key=x", '{"order":"月 1"}', { "Idempotency-Key: m4" }))
    )
    assert.equal(400, (admin.http("POST", url .. "/api/send/job?key=", "{}")))
    assert.equal(404, (admin.http("POST", url .. "/api/keys/release?consumer=work&key=other", "")))
    local result = shop:run("keys", "release", "work", "月 1", "other", "--json")
    assert.same({ 1, true }, { result.status, result.stdout:find '"released":%["月 1"%]' ~= nil })
    assert.matches('no failure holds key "other"', result.stderr)
    await_done(shop, { "m1", "m3", "m4" })
  end)
end)

it("`send` with keys says what still waits, and skips a line without one", function()
  local shop = Shop.new { routes = 'nowhere = { exchange = "$APP", retry = { "1h" } }' }
  local input = '{"k":"A"}\n{"k":"A"}\n{}\n{"k":[1]}\n{"k":2}\n'
  local result = shop:run("send", "nowhere", "--key-field", "k", { input = input })
  assert.matches("^queued 3 messages: RabbitMQ refused", result.stdout)
  assert.matches('line 3: the data has no field "k" to take the key from.*line 4: a table is not a key', result.stderr)
  local seen = shop:status()
  assert.same({ 1, 3, 3, "A" }, { result.status, seen.outbox.records, seen.outbox.keyed, seen.lines[1].lines[1].key })
end)

it("a timer is paused, run and resumed from the command line", function()
  local timer = 'timers = { report = { cron = "0 0 1 1 *", handler = function() redis("RPUSH", "$APP:ticks", 1) end } }'
  local shop = Shop.new { app = timer }
  assert.matches("no worker could run", shop:run("timers", "run", "report").stderr)
  assert.matches('unknown timer "reprot"', shop:run("timers", "pause", "reprot").stderr)
  shop:start()
  assert.same({ paused = { "report" } }, shop:json("timers", "pause", "report", "--json"))
  assert.matches("report +0 0 1 1 %* +%- +paused", shop:ok("status").stdout)
  shop:ok("timers", "run", "report")
  shop:expect("ticks", { "1" })
  assert.equal("resumed report\n", shop:ok("timers", "resume", "report").stdout)
  assert.is_false(shop:json("timers", "list", "--json").timers[1].paused)
end)
