-- Order and limits for each key, on the virtual clock.

local guard = require "moonpost.app.guard"
local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local function by_order(msg)
  return msg.data.order
end

local function publish(t, order, ...)
  for _, event in ipairs { ... } do
    local data = { order = order, event = event }
    t:publish { exchange = "orders", routing_key = "order", id = order .. event, data = data }
  end
end

local function history(t, order)
  return table.concat(t.redis:call("LRANGE", "history:" .. order, 0, -1), " ")
end

-- A handler that writes each event to its order's history, after `before`.
local function recorder(before)
  return function(msg)
    if before then
      before(msg)
    end
    msg:write("RPUSH", "history:" .. msg.data.order, msg.data.event)
  end
end

local function fails(id, times)
  return recorder(function(msg)
    assert(msg.id ~= id or msg.attempt > times, "not yet")
  end)
end

local function no_lines(t)
  assert.same({}, t.redis:call("KEYS", "*:lines:*"))
end

local ORDERED = { key = by_order, ordered = true }

describe("an ordered consumer", function()
  for _, partitions in ipairs { 1, 4 } do
    it(("keeps a key's order through a retry, while other keys go on (%d partitions)"):format(partitions), function()
      local t = shop.launch { app = shop.app(fails("Apaid", 2), ORDERED, { partitions = partitions }), workers = 3 }
      publish(t, "A", "created", "paid", "shipped")
      publish(t, "B", "created", "paid", "shipped")
      t:advance "5s"
      assert.same({ "created", "created paid shipped" }, { history(t, "A"), history(t, "B") })
      t:advance "2m"
      assert.equal("created paid shipped", history(t, "A"))
      no_lines(t)
    end)
  end

  it("has one reader, whose successor keeps the order", function()
    local t = shop.launch { app = shop.app(recorder(), ORDERED), workers = 3 }
    t:advance "3s"
    local consumers = t.broker:queue("shop.work").consumers
    assert.equal(1, #consumers)
    for _, member in ipairs(t.fleet.members) do
      if member.worker.parts.consumers.by_name.work.intake.subscription.consuming then
        member.machine:pause()
      end
    end
    publish(t, "A", table.unpack { 1, 2, 3, 4, 5, 6, 7, 8, 9 })
    t:advance "10s"
    assert.equal("", history(t, "A"))
    t:advance "1m"
    assert.equal("1 2 3 4 5 6 7 8 9", history(t, "A"))
  end)

  it("keeps the order when a second reader dies before it has parked what the first had", function()
    local t = shop.launch { app = shop.app(recorder(), ORDERED), workers = 3 }
    publish(t, "A", 1)
    t:advance "3s"
    t:down "redis"
    publish(t, "A", 2, 3, 4, 5, 6, 7, 8, 9)
    for _ = 1, 2 do
      t:advance "3s"
      for _, member in ipairs(t.fleet.members) do
        if member.worker.parts.consumers.by_name.work.intake.subscription.consuming then
          member.machine:kill()
        end
      end
    end
    t:up "redis"
    t:advance "1m"
    assert.equal("1 2 3 4 5 6 7 8 9", history(t, "A"))
  end)

  it("keeps the order through a crash in the handler", function()
    local t = shop.start(recorder(), ORDERED)
    t:crash { consumer = "work" }
    publish(t, "A", "created", "paid", "shipped")
    t:advance "1m"
    assert.equal("created paid shipped", history(t, "A"))
    no_lines(t)
  end)

  describe("whose message fails for good", function()
    local function held(keys)
      local state = { broken = true }
      keys = keys or ORDERED
      local t = shop.start(
        recorder(function(msg)
          if state.broken and msg.id == "Apaid" then
            msg:reject()
          end
        end),
        keys
      )
      publish(t, "A", "created", "paid", "shipped", "closed")
      t:advance "1h"
      return t, state
    end

    it("holds the key until a replay succeeds, also at the limit", function()
      local t, state = held { key = by_order, ordered = true, max_parked = { count = 3 } }
      publish(t, "A", "archived")
      t:replay("work", "Apaid")
      t:advance "1h"
      assert.same({ "created", 1 }, { history(t, "A"), (t.broker:depth "shop.work") })
      state.broken = false
      t:replay("work", "Apaid")
      t:advance "2s"
      assert.equal("created paid shipped closed archived", history(t, "A"))
      no_lines(t)
    end)

    it("can be released although its turn to be looked at came while the worker was busy", function()
      local t = shop.start(function(msg)
        if msg.data.event == "bad" then
          msg:reject()
        end
        moonpost.sleep(msg.data.event == "slow" and "20m" or "1ms")
        msg:write("RPUSH", "history:" .. msg.data.order, msg.data.event)
      end, { key = by_order, ordered = true, concurrency = 1, timeout = "1h" })
      publish(t, "Z", "bad", "next")
      t:advance "1s"
      publish(t, "A", "slow")
      publish(t, "B", "slow")
      t:advance "25m"
      t:release("work", "Z")
      t:advance "20m"
      assert.equal("next", history(t, "Z"))
      no_lines(t)
    end)

    it("lets the key go on after a discard", function()
      local t = held()
      t:discard("work", "Apaid")
      t:drain()
      assert.equal("created shipped closed", history(t, "A"))
      no_lines(t)
    end)

    it("lets an operator release the key, and a later replay comes last", function()
      local t, state = held()
      t:run(function()
        local worker = guard.scope().worker
        assert.is_true(worker.lines:release("work", "A", nil, worker:deadline()))
      end)
      t:drain()
      state.broken = false
      t:replay("work", "Apaid")
      t:drain()
      assert.equal("created shipped closed paid", history(t, "A"))
    end)

    it('goes on with "skip_failed"', function()
      assert.equal("created shipped closed", history(held { key = by_order, ordered = "skip_failed" }, "A"))
    end)

    it("empties its lines when a reload turns the order off", function()
      local t = held()
      t:reload(shop.app(recorder()))
      publish(t, "B", "created")
      t:advance "6m"
      assert.same({ "created shipped closed", "created" }, { history(t, "A"), history(t, "B") })
      no_lines(t)
    end)
  end)

  it("takes over from one without order, and loses nothing", function()
    local slow = recorder(function()
      moonpost.sleep "1s"
    end)
    local t = shop.launch { app = shop.app(slow, { concurrency = 2 }), workers = 2 }
    publish(t, "A", table.unpack { 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12 })
    t:reload(shop.app(slow, ORDERED))
    publish(t, "B", 1, 2, 3)
    t:advance "1m"
    assert.same({ 12, "1 2 3" }, { t.redis:call("LLEN", "history:A"), history(t, "B") })
  end)

  it("stops reading at the limit in bytes, and goes on in order", function()
    local keys, events = { key = by_order, ordered = true, prefetch = 2, max_parked = { bytes = "4KiB" } }, {}
    local t = shop.start(fails("A1", 1), keys)
    for event = 1, 20 do
      local data = { order = "A", event = event, pad = ("x"):rep(1000) }
      events[event] = event
      t:publish { exchange = "orders", routing_key = "order", id = "A" .. event, data = data }
    end
    t:advance "5s"
    assert.is_true(t.broker:depth "shop.work" >= 12)
    t:advance "20s"
    assert.equal(table.concat(events, " "), history(t, "A"))
    no_lines(t)
  end)

  it("rejects only the message whose key is no key, and runs those without one", function()
    local t = shop.start(function() end, ORDERED)
    for id, order in pairs { table = { 1 }, long = ("x"):rep(256), fraction = 1.5, fine = 7 } do
      t:publish { exchange = "orders", routing_key = "order", id = id, data = { order = order } }
    end
    t:publish { exchange = "orders", routing_key = "order", id = "none", data = {} }
    t:publish { exchange = "orders", routing_key = "order", id = "broken", body = "{" }
    t:drain()
    assert.same({ "done", "done" }, { t:outcome("work", "fine").status, t:outcome("work", "none").status })
    assert.equal(4, #t:failed { error = "`key` function failed" })
    no_lines(t)
  end)
end)

describe("`per_key`", function()
  it("limits each key across workers, and a backlog delays no other key", function()
    local running, most, started = {}, {}, {}
    local app = shop.app(function(msg)
      running[msg.key] = (running[msg.key] or 0) + 1
      most[msg.key], started[msg.id] = math.max(most[msg.key] or 0, running[msg.key]), moonpost.time()
      moonpost.sleep "1s"
      running[msg.key] = running[msg.key] - 1
    end, { key = by_order, per_key = { concurrency = 2 }, concurrency = 2 })
    local t = shop.launch { app = app, workers = 2 }
    for n = 1, 40 do
      publish(t, "big", n)
    end
    t:advance "3s"
    local sent_at = t:time()
    publish(t, "small", 1)
    t:advance "30s"
    assert.same({ big = 2, small = 1 }, most)
    assert.is_true(started.small1 - sent_at <= 1.01 and started.big40 ~= nil)
    no_lines(t)
  end)

  it("counts a suspect's start once, so that the lowest rate lets it run", function()
    local t = shop.start(recorder(), { key = by_order, per_key = { rate = { limit = 1, per = "1s" } }, crashes = 5 })
    t:crash { consumer = "work", times = 2 }
    publish(t, "A", 1)
    t:advance "5m"
    assert.equal("1", history(t, "A"))
  end)

  it("keeps each key's rate, retries included, at no cost in attempts", function()
    local starts = { A = {}, B = {} }
    local t = shop.start(function(msg)
      table.insert(starts[msg.key], moonpost.time())
      assert(msg.id ~= "A1" or msg.attempt == 2)
    end, { key = by_order, per_key = { rate = { limit = 2, per = "1s" } }, retry = { "0s" } })
    publish(t, "A", 1, 2, 3, 4, 5, 6)
    publish(t, "B", 1, 2)
    t:drain()
    assert.same({ 2, 2 }, { #starts.A, #starts.B })
    t:advance "5s"
    assert.same({ 7, {} }, { #starts.A, t:failed() })
    for index = 3, 7 do
      assert.is_true(starts.A[index] - starts.A[index - 2] >= 0.999)
    end
  end)
end)

describe("sends with a key", function()
  local function send(t, order, ...)
    for _, event in ipairs { ... } do
      t:send("order", { order = order, event = event }, { key = order, id = order .. event })
    end
  end

  it("enter the queue in order through a nack, an outage and a dead sender", function()
    local t, refusals = shop.start(recorder(), { ordered = true }), 2
    function t.broker.fate(message)
      if message.body:find '"paid"' and refusals > 0 then
        refusals = refusals - 1
        return "nack"
      end
    end
    send(t, "A", "created", "paid", "packed")
    t:down "rabbitmq"
    send(t, "A", "shipped")
    t:crash()
    t:up "rabbitmq"
    send(t, "A", "closed")
    t:advance "1m"
    assert.same({ 0, "created paid packed shipped closed" }, { refusals, history(t, "A") })
    no_lines(t)
  end)

  it("take their place when a delay ends", function()
    local t = shop.start(recorder(), { ordered = true })
    t:send("order", { order = "A", event = "late" }, { key = "A", delay = "10s" })
    send(t, "A", "early")
    t:advance "11s"
    send(t, "A", "last")
    t:drain()
    assert.equal("early late last", history(t, "A"))
  end)

  it("that an ordered handler stages keep its order, although its worker dies after a commit", function()
    local app = shop.app(function(msg)
      msg:send("done", msg.data, { key = msg.key })
    end, { key = by_order, ordered = true, lease = "1s" }, { partitions = 4 })
    app.consumers.next.ordered, app.consumers.next.handler = true, recorder()
    local t = shop.launch { app = app }
    t:crash { consumer = "work", at = "after" }
    publish(t, "A", 1, 2, 3)
    t:advance "1m"
    assert.equal("1 2 3", history(t, "A"))
    assert.same({}, t.redis:call("KEYS", "*:follow-up:*"))
  end)

  it("refuse a bad key, and `wait`", function()
    local t = shop.start(recorder())
    for words, options in pairs {
      ["is not a key"] = { key = {} },
      ["the limit is 255"] = { key = ("x"):rep(256) },
      ["takes no `wait`"] = { key = 1, wait = "confirm" },
    } do
      assert.error_matches(function()
        t:send("order", {}, options)
      end, words, 1, true)
    end
  end)
end)
