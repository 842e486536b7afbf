-- What an operator can see of messages that wait, and do to them and to a workflow that has failed.

local guard = require "moonpost.app.guard"
local listing = require "moonpost.ledger.wait_listing"
local moonpost = require "moonpost"
local overview = require "moonpost.operations.status"
local saga = require "spec.kit.saga"
local shop = require "spec.kit.shop"
local trace = require "moonpost.operations.trace"
local waiting = require "moonpost.operations.waiting"

local log, order, status = saga.log, saga.order, saga.status

local function look(t, fn, ...)
  local arguments = { ... }
  return t:run(function()
    return fn(guard.scope().worker, table.unpack(arguments))
  end)
end

local function note(word)
  return function()
    moonpost.redis.call("RPUSH", "log", word)
  end
end

local function checkout(msg)
  msg:step("reserve", note "reserve", { undo = note "release" })
  local paid = msg:wait("payment", { event = { "paid", "cancelled" }, key = msg.data.order, timeout = "30m" })
  msg:step("decide", note(paid and "paid" or "unpaid"))
  msg:sleep("settle in", "3m")
  assert(not msg.data.fails, "it fails")
  msg:write("RPUSH", "log", "end" .. (msg.data.note or ""))
end

local function ids(t, filter)
  return look(t, function(worker)
    local found = {}
    for waiter in waiting.each(worker, filter) do
      found[#found + 1] = waiter.id
    end
    table.sort(found)
    return table.concat(found, " ")
  end)
end

local function troubles(t)
  local titles = {}
  for _, trouble in ipairs(look(t, overview.read, 5).health.troubles) do
    titles[#titles + 1] = trouble.check == "workflows" and trouble.title or nil
  end
  return titles
end

local function pause(t, consumer, paused)
  look(t, function(worker)
    worker.control:pause(consumer, paused, worker:deadline())
  end)
  t:advance "2s"
end

describe("the list of waiting messages", function()
  it("tells which wait for what, and since when", function()
    local t = saga.start(checkout, nil, { partitions = 3 })
    order(t, "A")
    order(t, "B")
    t:advance "10m"
    t:send("paid", { order = "B" }, { id = "p1" })
    order(t, "C")
    for found, filter in pairs {
      ["A B C"] = {},
      ["A C"] = { event = "paid" },
      B = { wait = "settle in", consumer = "work" },
      C = { key = "C" },
      A = { wait = "payment", before = t:time() - 60 },
      [""] = { event = "pai" },
    } do
      assert.equal(found, ids(t, filter))
    end
    assert.same({ "B", "", "" }, { ids(t, { words = "ttle" }), ids(t, { key = "B" }), ids(t, { consumer = "next" }) })
    assert.error_matches(function()
      ids(t, { consumer = "wrok" })
    end, 'unknown consumer "wrok"')

    local shown = look(t, function(worker)
      return waiting.detail(worker, waiting.find(worker, "B", {})[1])
    end)
    assert.same({ '{"order":"B"}', true, 4 }, { shown.body, shown.undoable, #shown.journal })
    assert.same({ name = "paid", id = "p1" }, shown.journal[2].event)
    assert.near(180, shown.wait.ends_at - shown.wait.at, 1)
    local traced = look(t, trace.read, "A").consumers[1]
    assert.same({ "waiting", "payment", "A" }, { traced.status, traced.wait.name, traced.wait.key })
    assert.near(t:time() + 1200, traced.wait.ends_at, 1)
  end)

  it("counts the events that were kept, and their duplicates, under their own consumer", function()
    local t = saga.start(checkout)
    for _, id in ipairs { "one", "two", "two" } do
      t:publish { exchange = "payments", routing_key = "paid", id = id, data = { order = "A" } }
    end
    t:drain()
    local events = table.remove(look(t, overview.read, 5).consumers)
    assert.same({ "work.events", 2, 1 }, { events.name, events.done, events.duplicate })
  end)

  for name, filter in pairs { ["all"] = {}, ["one key's"] = { key = "same" } } do
    it(("pages through %s by cursor, in bounded stretches"):format(name), function()
      local t = saga.start(checkout, nil, { partitions = 2 })
      t:run(function()
        for number = 1, 400 do
          moonpost.send("order", { order = "same" }, { id = number })
        end
      end)
      t:advance "1s"
      local seen, count, pages, cursor = {}, 0, 0, nil
      repeat
        cursor, pages =
          look(t, function(worker)
            local scan = waiting.scan(worker, filter, cursor)
            scan:advance(50, function(waiter)
              seen[waiter.id], count = true, count + (seen[waiter.id] and 0 or 1)
            end)
            assert.is_true(scan.scanned <= 50)
            return scan.cursor
          end), pages + 1
      until not cursor
      assert.same({ 400, true }, { count, pages <= 10 })
    end)
  end

  it("reads large messages a few to a call", function()
    local t = saga.start(checkout)
    for number = 1, 6 do
      t:send("order", { order = number, note = ("x"):rep(600000) }, { id = number })
    end
    t:advance "1s"
    local calls, found = 0, 0
    look(t, function(worker)
      local counting = setmetatable({}, { __index = worker.ledger })
      function counting.send(_, ...)
        calls = calls + 1
        return worker.ledger:send(...)
      end
      listing.stretch(counting, "work", "", "", 200, worker:deadline(), function()
        found = found + 1
      end)
    end)
    assert.same({ 6, 3 }, { found, calls })
  end)
end)

for name, consumer in pairs { plain = {}, ordered = { ordered = true } } do
  describe(("an operator of a %s consumer"):format(name), function()
    local function start()
      local t = saga.start(checkout, consumer)
      order(t, "A", { key = "K" })
      return t
    end

    it("wakes a wait as its timeout would, and then a sleep", function()
      local t = start()
      t:wake("work", "A")
      t:drain()
      assert.same({ "reserve unpaid", "settle in" }, { log(t), t:outcome("work", "A").wait.name })
      t:wake("work", "A")
      t:drain()
      assert.same({ "reserve unpaid end", "done" }, { log(t), status(t, "A") })
      assert.is_nil(look(t, trace.read, "A").consumers[1].maybe_undone)
      assert.error_matches(function()
        t:wake("work", "A")
      end, 'no message "A" of "work" waits')
    end)

    for ending, lines in pairs { cancelled = "reserve", undone = "reserve release" } do
      it("has a message end as " .. ending, function()
        local t = start()
        t:cancel("work", "A", { undo = ending == "undone" })
        t:advance "1s"
        assert.same({ ending, lines, {} }, { status(t, "A"), log(t), saga.leftovers(t) })
        assert.equal(1, look(t, overview.read, 5).workflows[1][ending])
        assert.is_true(look(t, trace.read, "A").consumers[1].maybe_undone)
      end)
    end

    local function fail()
      local t = saga.start(checkout, consumer)
      t:send("order", { order = "A", fails = true }, { id = "A", key = "K" })
      t:advance "40m"
      assert.equal("failed", status(t, "A"))
      return t
    end

    it("has a failed message undone", function()
      local t = fail()
      assert.same({ "elapsed", "sleep" }, { t:failed()[1].journal[2].ending, t:failed()[1].journal[4].kind })
      t:undo("work", "A")
      t:advance "1s"
      assert.same({ "undone", "reserve unpaid release" }, { status(t, "A"), log(t) })
      assert.same({ {}, {} }, { t:failed(), saga.leftovers(t) })
    end)

    it("corrects a body after a wait, and the later stretches see the new one", function()
      local t = saga.start(function(msg)
        msg:sleep("first", "1m")
        assert(msg.data.total > 0, "no total")
        msg:sleep("second", "1m")
        assert(msg.data.total > 1, "too little")
        msg:sleep("third", "1m")
        msg:write("RPUSH", "log", msg.data.total)
      end, consumer)
      t:send("order", { total = 0 }, { id = "A", key = "K" })
      for total = 1, 2 do
        t:advance "5m"
        assert.equal(total - 1, t:failed()[1].data.total)
        t:replay("work", "A", { body = ('{"total":%d}'):format(total) })
      end
      t:advance "5m"
      assert.same({ "2", "done", {} }, { log(t), status(t, "A"), saga.leftovers(t) })
    end)

    it("sees each message counted in one place", function()
      local t = start()
      order(t, "B", { key = "L" })
      order(t, "C", { key = "K" })
      pause(t, "work", true)
      t:wake("work", "B")
      t:advance "2s"
      local expected = { ready = 0, parked = 0, held = 0, running = 0, retrying = 0, waiting = 2, woken = 1 }
      if consumer.ordered then
        expected.parked, expected.waiting, expected.woken = 2, 1, 0
      end
      assert.same(expected, look(t, overview.read, 5).places)
    end)
  end)
end

it("a woken message that runs is counted as running alone", function()
  local t = shop.start(function(msg)
    msg:sleep("first", "1s")
    moonpost.sleep "20s"
  end)
  order(t, "A")
  t:advance "5s"
  local places = look(t, overview.read, 5).places
  assert.same({ 1, 0, 0, 0 }, { places.running, places.held, places.waiting, places.woken })
end)

describe("the undo of a failed message", function()
  it("is refused if there is nothing to undo", function()
    local t = shop.start(function(msg)
      msg:step("plain", note "plain")
      msg:reject "no"
    end)
    order(t, "A")
    assert.error_matches(function()
      t:undo("work", "A")
    end, "none of its finished steps has an undo")
  end)

  for step, lines in pairs { happened = "reserve refund release", rerun = "reserve release" } do
    it("takes an uncertain step for what the operator says: " .. step, function()
      local t = shop.start(function(msg)
        msg:step("reserve", note "reserve", { undo = note "release" })
        msg:step("charge", function() end, { once = true, undo = note "refund" })
      end)
      t:crash { step = "charge", at = "unrecorded" }
      order(t, "A")
      t:advance "2m"
      assert.error_matches(function()
        t:undo("work", "A")
      end, 'step "charge" is uncertain')
      t:undo("work", "A", { step = step })
      t:advance "1s"
      assert.same({ "undone", lines }, { status(t, "A"), log(t) })
    end)
  end
end)

describe("the health of workflows", function()
  it("reports messages whose consumer is gone, which can only be cancelled", function()
    local t, without = saga.start(checkout), saga.app(checkout)
    order(t, "A")
    without.consumers.work = nil
    t:reload(without)
    t:advance "2s"
    assert.same({ "The old consumer work has messages waiting" }, troubles(t))
    assert.error_matches(function()
      t:cancel("work", "A", { undo = true })
    end, "the app no longer has consumer work")
    t:cancel("work", "A")
    assert.same({ {}, {} }, { troubles(t), saga.leftovers(t) })
  end)

  it("reports waits for an event that `awaits` has lost, until they end", function()
    local t, changed = saga.start(checkout, nil, { partitions = 2 }), saga.app(checkout, nil, { partitions = 2 })
    order(t, "A")
    order(t, "B")
    assert.same({ { events = { "paid", "cancelled" }, count = 2 } }, look(t, overview.read, 5).workflows[1].awaited)
    assert.same({}, troubles(t))
    changed.consumers.work.awaits.cancelled = nil
    t:reload(changed)
    assert.same({ "Messages of work wait in vain" }, troubles(t))
    t:send("paid", { order = "A" })
    t:advance "31m"
    assert.same({}, troubles(t))
  end)

  it("reports timeouts that wait for the events' queue", function()
    local t = saga.start(checkout)
    order(t, "A")
    pause(t, "work.events", true)
    t:advance "32m"
    assert.same({ "Timeouts of work are overdue" }, troubles(t))
    pause(t, "work.events", false)
    t:advance "5s"
    assert.same({}, troubles(t))
  end)

  it("reports wakes that no worker takes in time, unless the consumer is paused", function()
    local t = shop.start(function(msg)
      msg:sleep("first", "1s")
      moonpost.sleep "20s"
    end, { concurrency = 1 })
    for number = 1, 10 do
      order(t, number)
    end
    t:advance "70s"
    assert.same({ "Wakes of work are overdue" }, troubles(t))
    pause(t, "work", true)
    assert.same({}, troubles(t))
    pause(t, "work", false)
    t:advance "5m"
    assert.same({}, troubles(t))
  end)
end)
