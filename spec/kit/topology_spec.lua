-- What the broker may drop or strand: under policies, with doubtful counts, and when the app's queues change.

local Inventory = require "moonpost.ledger.inventory"
local metrics = require "moonpost.admin.metrics"
local overview = require "moonpost.operations.status"
local shop = require "spec.kit.shop"

local function nothing() end

local function fail_once(msg)
  assert(msg.attempt > 1, "not yet")
end

local function send(t, count, route)
  for id = 1, count do
    t:send(route or "order", {}, { id = tostring(id) })
  end
  t:drain()
end

local function done(t, count)
  local total = 0
  for id = 1, count do
    total = total + (t:outcome("work", tostring(id)).status == "done" and 1 or 0)
  end
  return total
end

local function logged(t, words)
  local count = 0
  for _, entry in ipairs(t.logs) do
    count = count + (entry.message:find(words, 1, true) and 1 or 0)
  end
  return count
end

-- Runs a function with one of the workers.
local function with_worker(t, place, fn)
  return t:act(t.fleet.call, t.fleet, place, fn)
end

local function status(t)
  return with_worker(t, 1, function(worker)
    return overview.read(worker, 2)
  end)
end

local function metrics_of(t, seen)
  return with_worker(t, 1, function(worker)
    return metrics.render(setmetatable({ host = require "moonpost.host" }, { __index = worker }), seen, 0)
  end)
end

local function findings(t)
  local found = {}
  for _, trouble in ipairs(status(t).health.troubles) do
    found[#found + 1] = trouble.check == "queues" and trouble or nil
  end
  return found
end

local function pause(t, paused)
  with_worker(t, 1, function(worker)
    worker.control:pause("work", paused, worker:deadline())
  end)
  t:advance "2s"
end

local function reload_one(t, place, app)
  with_worker(t, place, function(worker)
    worker.options.app = app
    assert(require("moonpost.worker.reload").run(worker))
  end)
end

local function restart(t, app)
  t.fleet.options.app = app
  t:crash()
end

local function bound(t, routing_key)
  local names = {}
  for index, queue in ipairs(t.broker:route("orders", routing_key)) do
    names[index] = queue.name
  end
  table.sort(names)
  return names
end

for _, version in ipairs { "3.10.8", "4.2.5" } do
  describe("under a policy that expires queues on RabbitMQ " .. version, function()
    local function start(app, policy)
      local t = shop.launch { app = app }
      t.broker.version = version
      t.broker:policy(policy or { expires = 25000 })
      t:crash()
      return t
    end

    it("only the holder of its lock touches an ordered queue, which outlasts it", function()
      local seen, strangers = {}, 0
      local function note(msg)
        seen[#seen + 1] = msg.id
      end
      local t = shop.launch { app = shop.app(note, { ordered = true }), workers = 2 }
      t.broker.version = version
      t.broker:policy { expires = 25000 }
      pause(t, true)
      function t.world.transit(link, item)
        if item[1] == "basic.consume" and item[3].queue == "shop.work" then
          local lock = t.broker.queues["shop.work.reader"]
          strangers = strangers + (lock and lock.owner.link == link and 0 or 1)
        end
      end
      for id = 1, 3 do
        t:send("order", {}, { id = id, key = "a" })
      end
      t:crash()
      t:advance "2m"
      pause(t, false)
      t:advance "5s"
      assert.same({ { "1", "2", "3" }, 0 }, { seen, strangers })
    end)

    it("retries outlast it", function()
      local t = start(shop.app(fail_once, { retry = { "40s" } }))
      send(t, 10)
      t:advance "39s"
      assert.equal(0, done(t, 10))
      t:advance "3s"
      assert.equal(10, done(t, 10))
    end)

    it("retries outlast it, and are on time, with a delivery limit too", function()
      local t = start(shop.app(fail_once, { retry = { "5m" } }), { expires = 25000, ["delivery-limit"] = 2 })
      send(t, 10)
      t:advance "299s"
      assert.equal(0, done(t, 10))
      t:advance "5s"
      assert.equal(10, done(t, 10))
    end)

    it("retries outlast it when their delay is dropped from the app and the worker restarts", function()
      local t = start(shop.app(fail_once, { retry = { "2m" } }))
      send(t, 10)
      t:reload(shop.app(fail_once, { retry = { "1s" } }))
      t:advance "30s"
      t:crash()
      t:advance "2m"
      assert.equal(10, done(t, 10))
    end)

    it("retries outlast it in a wait queue that no inventory knows, and while Redis is away", function()
      local t = start(shop.app(fail_once, { retry = { "2m" } }))
      send(t, 10)
      t.redis:call("DEL", "{shop:0}:topology")
      t:crash()
      t:advance "1s"
      t:down "redis"
      t:advance "1m"
      t:up "redis"
      t:advance "1m"
      assert.equal(10, done(t, 10))
    end)

    it("a check outlasts it", function()
      local routes = { order = { exchange = "orders", delivery = "check", check_after = { "1m", "5m" } } }
      local t = start(shop.app(nothing, nil, { routes = routes }))
      function t.broker.fate(message)
        return message.exchange == "orders" and t.broker.world.now < 30 and "purge" or nil
      end
      send(t, 1)
      assert.equal(0, done(t, 1))
      t:advance "70s"
      assert.equal(1, done(t, 1))
    end)

    it("a paused consumer's queue outlasts it, and spends no deliveries", function()
      local t = start(shop.app(nothing), { expires = 25000, ["delivery-limit"] = 1 })
      pause(t, true)
      send(t, 10)
      t:advance "5m"
      pause(t, false)
      assert.equal(10, done(t, 10))
    end)
  end)
end

describe("a classic queue in a vhost whose default type is quorum", function()
  local app = shop.app(nothing, { queue = "plain", queue_type = "classic" })

  it("is classic", function()
    local t = shop.start(nothing)
    t.broker.default_queue_type = "quorum"
    t:reload(app)
    assert.is_false(t.broker:queue("plain").quorum)
  end)

  it("stays in use if it was declared without a type, and so is a quorum queue", function()
    local t = shop.start(nothing)
    t.broker.default_queue_type = "quorum"
    with_worker(t, 1, function(worker)
      local channel <close> = worker.amqp:channel(0)
      assert(channel:call("queue.declare", { queue = "plain", durable = true }))
    end)
    t:reload(app)
    send(t, 1)
    t:advance "1m"
    assert.same({ 1, 1 }, { done(t, 1), logged(t, "not of the type that app.lua states") })
  end)
end)

describe("a doubtful count", function()
  it("does not end a subscription", function()
    local t = shop.start(function()
      require("moonpost").sleep "25s"
    end)
    send(t, 1)
    t.broker:queue("shop.work").doubtful = true
    t:advance "24s"
    assert.same({ 0, 0 }, { logged(t, "subscribing again"), t:outcome("work", "1").duplicates })
    assert.same({ 0, 1 }, { t.broker:depth "shop.work" })
  end)

  it("is not shown as an empty queue", function()
    local t = shop.start(nothing)
    t:advance "2s"
    t.broker:queue("shop.work").doubtful = true
    local consumers = status(t).consumers
    assert.same({ "next", 0 }, { consumers[1].name, consumers[1].ready })
    assert.same({ "work", nil, true }, { consumers[2].name, consumers[2].ready, consumers[2].doubtful })
  end)

  it("does not make the checker think that it has read all receipts", function()
    local routes = { order = { exchange = "orders", delivery = "check", check_after = { "3s", "5m" } } }
    local t = shop.start(nothing, nil, { routes = routes })
    local receipts = t.broker:queue "shop.receipts"
    receipts.doubtful, receipts.consumers[1].starved = true, true
    send(t, 1)
    t:advance "6s"
    receipts.doubtful, receipts.consumers[1].starved = nil, nil
    receipts:dispatch()
    t:advance "5s"
    assert.same({ 1, 1 }, { done(t, 1), #t:sent "order" })
    assert.equal(0, t:outcome("work", "1").duplicates)
  end)
end)

describe("a consumer that gets nothing although its queue is not empty", function()
  local function start()
    local t = shop.start(nothing)
    t.broker.version = "4.2.5"
    t:crash()
    t:advance "1s"
    return t
  end

  it("subscribes again, and says so", function()
    local t = start()
    t.broker:queue("shop.work").consumers[1].starved = true
    send(t, 20)
    t:advance "12s"
    assert.same({ 20, 1 }, { done(t, 20), logged(t, "gets nothing") })
    assert.is_nil(status(t).consumers[2].starved)
  end)

  it("shows in the status, the doctor and the metrics as long as that does not help", function()
    local t = start()
    local queue = t.broker:queue "shop.work"
    queue.next_consumer = nothing
    send(t, 20)
    t:advance "35s"
    local seen = status(t)
    assert.same({ true, 20, 1 }, { seen.consumers[2].starved, seen.consumers[2].ready, logged(t, "gets nothing") })
    assert.matches("gets nothing from queue shop.work", findings(t)[1].message)
    assert.matches('consumer_starved{app="shop",consumer="work"} 1', metrics_of(t, seen), 1, true)
    queue.next_consumer = nil
    queue:dispatch()
    t:advance "2s"
    assert.same({ 20, 0 }, { done(t, 20), #findings(t) })
  end)

  it("is not one whose handlers are all busy", function()
    local t = shop.start(function()
      require("moonpost").sleep "25s"
    end, { concurrency = 1, prefetch = 1 })
    send(t, 5)
    t:advance "1m"
    assert.equal(0, logged(t, "gets nothing"))
  end)
end)

describe("a consumer's old queue", function()
  local function app(queue, more)
    local keys = more or {}
    keys.queue, keys.retry = queue, { "1m" }
    return shop.app(fail_once, keys)
  end

  it("is unbound by a reload, and its retries run from the new queue, on time", function()
    local t = shop.launch { app = app "old" }
    send(t, 50)
    t:reload(app "new")
    assert.same({ "new" }, bound(t, "order"))
    t:advance "58s"
    assert.equal(0, done(t, 50))
    t:advance "5s"
    assert.equal(50, done(t, 50))
    assert.same({ { queue = "old", consumer = "work", moved_to = "new", messages = 0 } }, status(t).former_queues)
  end)

  it("is in the inventory before it is bound, in case its worker dies at once", function()
    local t, known = shop.launch { app = app "old" }, nil
    function t.world.transit(_, item)
      if item[1] == "queue.bind" and known == nil then
        known = t.redis:call("HEXISTS", "{shop:0}:topology", Inventory.id { kind = "queue", queue = "new" })
      end
    end
    restart(t, app "new")
    assert.equal(1, known)
  end)

  it("is unbound and emptied after a restart, and so is what reaches it later", function()
    local t = shop.launch { app = app "old" }
    pause(t, true)
    send(t, 50)
    restart(t, app "new")
    pause(t, false)
    t:advance "30s"
    assert.same({ { "new" }, 0 }, { bound(t, "order"), (t.broker:depth "old") })
    t:publish { queue = "old", id = "late", data = {} }
    t:advance "75s"
    assert.same({ 50, "done" }, { done(t, 50), t:outcome("work", "late").status })
  end)

  it("keeps its messages while the new queue refuses them", function()
    local t = shop.launch { app = app "old" }
    pause(t, true)
    send(t, 20)
    function t.broker.fate()
      return "nack"
    end
    t:reload(app "new")
    t:advance "25s"
    assert.equal(20, status(t).former_queues[1].messages)
    t.broker.fate = nil
    t:advance "12s"
    assert.same({ 0, 20 }, { t.broker:depth "old", (t.broker:depth "new") })
  end)

  it("gives up only its retries if another program owns it", function()
    local t = shop.launch { app = app "old" }
    t:reload(app("old", { declare = false }))
    t:advance "11s"
    send(t, 5)
    t:reload(app "new")
    t:publish { queue = "old", id = "theirs", data = {} }
    t:advance "65s"
    assert.same({ 5, 1 }, { done(t, 5), (t.broker:depth "old") })
  end)

  it("is shown until it is deleted, if the consumer was removed", function()
    local t, without = shop.start(nothing), shop.app(nothing)
    without.consumers.work = nil
    t:reload(without)
    send(t, 3)
    t:crash()
    t:advance "25s"
    local seen = status(t)
    assert.same({ { queue = "shop.work", consumer = "work", messages = 3 } }, seen.former_queues)
    assert.matches("shop.work, which holds 3 messages: consumer work was removed", findings(t)[1].message)
    assert.matches('former_queue_depth{app="shop",queue="shop.work"} 3', metrics_of(t, seen), 1, true)
    assert.is_true(logged(t, "the app no longer has queue shop.work") > 0)
    t.broker:delete_queue "shop.work"
    t:advance "12s"
    assert.same({ {}, 0 }, { status(t).former_queues, #findings(t) })
    local id = Inventory.id { kind = "queue", queue = "shop.work" }
    assert.equal(0, t.redis:call("HEXISTS", "{shop:0}:topology", id))
  end)
end)

describe("a binding", function()
  local both, one = shop.app(nothing, { bind = { "order", "extra" } }), shop.app(nothing, { bind = "order" })

  it("goes when the last worker that lists it has reloaded, and not before", function()
    local t = shop.launch { app = both, workers = 2 }
    reload_one(t, 1, one)
    for _ = 1, 60 do
      assert.same({ "shop.work" }, bound(t, "extra"))
      t:advance "500ms"
    end
    reload_one(t, 2, one)
    assert.same({ {}, { "shop.work" } }, { bound(t, "extra"), bound(t, "order") })
  end)

  it("goes after a restart", function()
    local t = shop.launch { app = both }
    restart(t, one)
    t:advance "25s"
    assert.same({ {}, { "shop.work" } }, { bound(t, "extra"), bound(t, "order") })
  end)

  it("stays while a worker of Moonpost 0.1 lives, which does not say what it lists", function()
    local t = shop.launch { app = both }
    with_worker(t, 1, function(worker)
      worker.control:announce("old", { id = "old", roles = { "consumer" }, consumers = {} }, 30, worker:deadline())
    end)
    t:reload(one)
    t:advance "29s"
    assert.same({ "shop.work" }, bound(t, "extra"))
    t:advance "25s"
    assert.same({}, bound(t, "extra"))
  end)

  it("goes once both servers are back, if they were away during the reload", function()
    local t = shop.launch { app = both }
    t:down "redis"
    t:down "rabbitmq"
    t:reload(one)
    t:up "redis"
    t:up "rabbitmq"
    t:advance "25s"
    assert.same({}, bound(t, "extra"))
  end)
end)

describe("a reload while the broker is away", function()
  it("is refused if it changes a queue's arguments", function()
    local t = shop.start(nothing)
    t:down "rabbitmq"
    local reloaded, err = pcall(t.reload, t, shop.app(nothing, { arguments = { ["x-max-length"] = 9 } }))
    assert.is_false(reloaded)
    assert.matches("queue shop.work .*another `queue`", tostring(err))
  end)

  it("is reported when the broker is back and refuses a queue that is new to the app", function()
    local t = shop.start(nothing)
    with_worker(t, 1, function(worker)
      local channel <close> = worker.amqp:channel(0)
      assert(channel:call("queue.declare", { queue = "taken", durable = true }))
    end)
    t:down "rabbitmq"
    t:reload(shop.app(nothing, { queue = "taken" }))
    t:up "rabbitmq"
    t:advance "2s"
    assert.equal(1, logged(t, "queue taken: PRECONDITION_FAILED"))
    assert.matches("^queue taken: .*other arguments", status(t).workers[1].refusal)
  end)
end)

it("moves the retries of a consumer's old queue although a sender still runs the old app", function()
  local t = shop.start(fail_once)
  t.fleet.options.roles = { "producer" }
  t.fleet:start(2)
  t:advance "2s"
  send(t, 5)
  t.fleet.members[1].worker.options.app = shop.app(fail_once, { queue = "moved" })
  assert(with_worker(t, 1, require("moonpost.worker.reload").run))
  for _ = 1, 5 do
    t:advance "10s"
  end
  assert.same({ 5, 1 }, { done(t, 5), logged(t, "no longer has queue shop.work") })
  assert.matches("shop.work", findings(t)[1].message, 1, true)
end)

it("sends a retry that has waited in the ledger to its consumer's new queue, if the old one is gone", function()
  local t = shop.start(fail_once, { retry = { "1m" }, retry_in = "ledger" })
  send(t, 5)
  t:reload(shop.app(fail_once, { retry = { "1m" }, retry_in = "ledger", queue = "moved" }))
  t:advance "10s"
  t.broker:delete_queue "shop.work"
  t:advance "2m"
  assert.equal(5, done(t, 5))
end)
