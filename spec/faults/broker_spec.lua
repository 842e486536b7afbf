local Load = require "spec.faults.load"
local Shop = require "spec.e2e.shop"
local new_probe = require "spec.faults.probe"
local support = require "spec.support"

describe("a broker", function()
  local rabbitmq
  setup(function()
    rabbitmq = support.servers.rabbitmq()
  end)

  it("with a memory alarm stops neither sends, acks nor SIGTERM, and the outbox drains afterwards", function()
    local probe = new_probe { amqp = rabbitmq.url }
    local worker = probe:start()
    probe:publish("held", '{"hold":"gate"}')
    probe:await_runs(1)
    assert(rabbitmq:ctl("set_vm_memory_high_watermark", "0.0001"))
    local function clear()
      assert(rabbitmq:ctl("set_vm_memory_high_watermark", "0.4"))
    end
    local alarmed = true
    support.cleanup(function()
      return alarmed and clear()
    end)

    -- 24 MiB is more than the sockets' buffers hold, and more than may be unconfirmed.
    local sender = probe.app:spawn(
      "exec",
      probe.app:script [[
        for id = 1, 24 do moonpost.send("job", { padding = ("x"):rep(1 << 20) }, { id = id }) end
        moonpost.log.info "all accepted"
        moonpost.sleep "5m"
      ]]
    )
    sender:await "all accepted"
    sender:await "has blocked publishers"
    support.eventually(function()
      assert.matches("has blocked publishers", probe.app:run("status").stdout)
    end)
    assert.equal(24, probe.app:json("status", "--json").outbox.records)

    probe:let_go "gate"
    probe:await_commits "held"
    assert.is_number(sender:stop(20))
    assert.equal(0, worker:stop(20))
    assert.equal(0, (support.amqp(rabbitmq.url):depth(probe.queue)))

    worker = probe:start()
    clear()
    alarmed = false
    local ids = { "held" }
    for id = 1, 24 do
      ids[#ids + 1] = id
    end
    probe:await_commits(table.unpack(ids))
    probe:finish(worker)
    assert.equal(1, probe:runs "held")
  end)

  it("with a memory alarm charges no handler for the large rejected bodies that wait to be passed on", function()
    local shop = Shop.new {
      env = { MOONPOST_AMQP_URL = rabbitmq.url },
      amqp_url = rabbitmq.url,
      consumer = "retry = {}",
      handler = 'assert(#("x"):rep(100000) > 0)',
      consumers = 'big = { exchange = "$APP", bind = "big", handler = function(msg) msg:reject() end },',
      app = 'limits = { memory = "16MiB", body = "1MiB", held = "16MiB" }, shutdown = "0s"',
    }
    shop:ok "declare"
    local ids = Shop.numbered(64)
    for _, id in ipairs(ids) do
      shop.broker:publish(shop.name, "big", ("x"):rep(1000000), { message_id = id })
      shop:publish("{}", { message_id = id })
    end
    assert(rabbitmq:ctl("set_vm_memory_high_watermark", "0.0001"))
    support.cleanup(function()
      assert(rabbitmq:ctl("set_vm_memory_high_watermark", "0.4"))
    end)
    shop:ok("pause", "work")
    local worker = shop:start()
    worker:await "has blocked publishers"
    shop:ok("resume", "work")
    shop:expect("done", ids)
    assert.is_true(shop.broker:depth(shop.name .. ".big") > 50)
    worker:kill()
  end)

  it("that cancels the consumer, since its queue is deleted, is consumed from again", function()
    local probe = new_probe { amqp = rabbitmq.url }
    local worker = probe:start()
    probe:broker():call("queue.delete", { queue = probe.queue })
    worker:await "cancelled our consumer"
    support.eventually(function()
      probe:publish "after"
    end, "the queue and its binding")
    probe:await_commits "after"
    probe:finish(worker)
  end)

  it("that grants only the documented permissions carries retries, checks and failures", function()
    local load = Load.new { env = { MOONPOST_AMQP_URL = rabbitmq.url }, redis = support.servers.redis_url }
    local patterns = {}
    for pattern in support.read("docs/servers.md"):match("set_permissions moonpost[^\n]*"):gmatch "'(.-)'" do
      patterns[#patterns + 1] = pattern:gsub("shop", load.app.name):gsub("orders", load.app.name)
    end
    assert(rabbitmq:ctl("add_user", "moonpost", "secret"))
    assert(rabbitmq:ctl("set_permissions", "moonpost", table.unpack(patterns)))
    load.app.env.MOONPOST_AMQP_URL = rabbitmq.url:gsub("guest:guest", "moonpost:secret")
    local worker = load:worker()
    load:sender()
    load:release(1000)
    assert.is_true(load:settle(nil, 30))
    local tally = load:tally()
    assert.same({ 999, 1 }, { tally.committed, tally.rejected })
    assert.not_matches("ACCESS_REFUSED", worker:log())
  end)

  it("that does not grant an ordered consumer's lock ends the worker, which names that queue", function()
    assert(rabbitmq:ctl("add_user", "narrow", "secret"))
    assert(rabbitmq:ctl("set_permissions", "narrow", "^(?!.*reader$)", ".*", ".*"))
    local url = rabbitmq.url:gsub("guest:guest", "narrow:secret")
    local app = support.app(
      'return { name = "$APP", consumers = { work = { queue = "$APP.old", ordered = true, handler = print } } }',
      { MOONPOST_AMQP_URL = url }
    )
    local result = app:run("run", { timeout = 30 })
    assert.equal(1, result.status)
    assert.matches("ACCESS_REFUSED.*%.old%.reader", result.stderr)
  end)

  it("whose ack timeout fires is consumed from again, and the slow message commits once", function()
    assert(
      rabbitmq:ctl(
        "eval",
        "application:set_env(rabbit, consumer_timeout, 500), application:set_env(rabbit, channel_tick_interval, 100)."
      )
    )
    local probe = new_probe { amqp = rabbitmq.url }
    local worker = probe:start()
    probe:publish("slow", '{"hold":"gate"}')
    worker:await "the broker closed our channel[^\n]*timed out"
    probe:publish "after"
    probe:await_commits "after"
    probe:let_go "gate"
    probe:await_commits("slow", "after")
    probe:finish(worker)
    assert.equal(1, probe:runs "slow")
  end)
end)
