local host = require "moonpost.host"
local support = require "spec.support"
local watched = require "spec.support.watched_app"

local function route(options)
  return ('routes = { order = { exchange = EXCHANGE, delivery = "check", %s } },'):format(options)
end

-- The second check never comes within a spec, so each message is resent once at most.
local ONE_CHECK = route 'check_after = { "100ms", "1h" }'
local STOCK = 'consumers = { stock = counting "stock" },'

local function send(shop, count)
  local ids = {}
  for id = 1, count do
    ids[id] = id
  end
  shop.app:exec(("for id = 1, %d do moonpost.send('order', { n = id }, { id = tostring(id) }) end"):format(count))
  return ids
end

-- Runs a checker alone until it has dealt with every check that is due, having asked for so many resends.
local function run_checker(shop, resends)
  support.eventually(function()
    local checker = shop.app:start("--roles", "checker")
    shop:await_depth("checks", 0)
    shop:await_depth("receipts", 0)
    support.eventually(function()
      return shop:depth "resend" >= resends
    end)
    assert.equal(0, checker:stop())
    return shop:depth "checks" == 0
  end)
  assert.equal(resends, shop:depth "resend")
end

local function consume(shop, consumer, ids)
  local worker = shop.app:start("--roles", "consumer")
  local once = shop:await_commits(consumer, ids)
  assert.equal(0, worker:stop())
  return once
end

describe("check delivery", function()
  it("brings back confirmed messages that were purged from the work queue, with several checkers apart", function()
    local shop = watched(ONE_CHECK .. STOCK)
    local ids = send(shop, 40)
    assert.equal(40, shop:purge "stock")
    shop.app:start("--roles", "checker")
    shop.app:start("--roles", "checker")
    shop.app:start("--roles", "producer,consumer")
    assert.same(shop:await_commits("stock", ids), shop:counts("runs", "stock"))
    assert.equal(80, shop:depth "tap")
  end)

  it("runs nothing twice when a receipt is lost, and sends the receipt again", function()
    local shop = watched(ONE_CHECK .. STOCK)
    local once = consume(shop, "stock", send(shop, 1))
    assert.equal(1, shop:purge "receipts")
    shop:await_depth("checks", 1)
    run_checker(shop, 1)
    shop.app:start("--roles", "producer,consumer")
    shop:await_depth("receipts", 1)
    assert.same({ 2, once, once }, { shop:depth "tap", shop:counts("runs", "stock"), shop:counts("commits", "stock") })
  end)

  it("resends nothing for checks that fell due while the checker was down, even if it is stopped at once", function()
    local shop = watched(ONE_CHECK .. STOCK)
    local ids = send(shop, 100)
    -- More than a checker fetches at once, so that the receipts which matter are still in the queue when it starts.
    local socket, older = support.amqp().socket, '{"consumer": "x.y", "receipts": [{"route": "order", "id": "0"}]}'
    for _ = 1, 2000 do
      socket:publish(1, "", shop:queue "receipts", "\0\0", older)
    end
    shop:await_depth("receipts", 2000)
    consume(shop, "stock", ids)
    shop:await_depth("checks", 100)
    assert.equal(0, shop.app:start("--roles", "checker"):stop())
    run_checker(shop, 0)
  end)

  it("resends for the one consumer that has not finished, and runs the other no more", function()
    local shop = watched(ONE_CHECK .. 'consumers = { stock = counting "stock", mail = counting "mail" },')
    local ids = send(shop, 3)
    assert.equal(3, shop:purge "mail")
    local once = consume(shop, "stock", ids)
    local worker = shop.app:start()
    shop:await_commits("mail", ids)
    shop:await_depth("stock", 0)
    assert.equal(0, worker:stop())
    assert.same({ once, once }, { shop:counts("runs", "stock"), shop:counts("runs", "mail") })
  end)

  it("works between two apps with different Redis servers, and sends while the sender's is down", function()
    local redis = support.servers.redis()
    local crm = watched 'consumers = { contacts = counting "contacts" }'
    local expect = ('check_after = { "100ms", "1h" }, expect = { "%s.contacts" }'):format(crm.app.name)
    local shop = watched(route(expect), { MOONPOST_REDIS_URL = redis.url }, crm.exchange)
    crm.app:ok "declare"
    redis:kill()
    local ids = send(shop, 3)
    consume(crm, "contacts", ids)
    assert(redis:start())
    shop:await_depth("checks", 3)
    run_checker(shop, 0)
    shop.app:exec "moonpost.send('order', {})"
    shop:await_depth("checks", 1)
    run_checker(shop, 1)
  end)

  it("ends in the failed store if a consumer never answers, and takes a late receipt from another client", function()
    local shop = watched(route 'check_after = { "50ms", "50ms" }, expect = { "billing.invoices" }')
    shop.app:start()
    send(shop, 1)
    local failure = support.eventually(function()
      return shop:failed()[1]
    end)
    assert.same({ "1", "check" }, { failure.id, failure.stage })
    assert.matches("billing.invoices", failure.error, 1, true)

    local queue = shop:queue "invoices"
    shop.amqp:call("queue.declare", { queue = queue, durable = true })
    shop.amqp:call("queue.bind", { queue = queue, exchange = shop.exchange, routing_key = "order" })
    assert.is_true(shop.amqp:publish("", queue, "{}", shop.amqp:get(shop:queue "tap").properties))
    local argv = { "/usr/bin/python3", "-I", "spec/support/receipt_consumer.py", support.servers.amqp_url(), queue }
    support.start(argv):await "handled 1\n"
    support.eventually(function()
      return shop:failed("success")[1]
    end)
  end)

  it("asks for no resend once a consumer in another client has answered", function()
    local shop = watched(route 'check_after = { "100ms", "1h" }, expect = { "billing.invoices" }')
    local queue = shop:queue "invoices"
    shop.amqp:call("queue.declare", { queue = queue, durable = true })
    shop.amqp:call("queue.bind", { queue = queue, exchange = shop.exchange, routing_key = "order" })
    local argv = { "/usr/bin/python3", "-I", "spec/support/receipt_consumer.py", support.servers.amqp_url(), queue }
    local consumer = support.start(argv)
    send(shop, 3)
    consumer:await "handled 3\n"
    shop:await_depth("checks", 3)
    run_checker(shop, 0)
  end)

  it("runs a handler once although it outlasts its lease and the check delay", function()
    local shop = watched(ONE_CHECK .. [[consumers = { stock = counting("stock", { lease = "2s", during = function()
      while not moonpost.redis.call("GET", "$APP:go") do moonpost.sleep "20ms" end
    end }) },]])
    shop.app:start()
    shop.app:start()
    local ids = send(shop, 1)
    support.eventually(function()
      return next(shop:counts("runs", "stock"))
    end)
    local lapse = host.now() + 2.5
    shop:await_depth("tap", 2)
    support.eventually(function()
      return host.now() > lapse
    end)
    shop.redis("SET", shop.app.name .. ":go", 1)
    assert.same(shop:await_commits("stock", ids), shop:counts("runs", "stock"))
  end)
end)
