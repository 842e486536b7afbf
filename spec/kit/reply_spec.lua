local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local function call(t, id, reply_to)
  local properties = { reply_to = reply_to, correlation_id = "call " .. id }
  t:publish { exchange = "orders", routing_key = "order", id = id, data = { n = 20 }, properties = properties }
  t:drain()
end

local function double(msg)
  msg:reply { n = 2 * msg.data.n }
end

local function declare(t, arguments)
  t:run(function()
    moonpost.amqp.declare_queue("caller", { arguments = arguments })
  end)
end

local function logged(t, words)
  local count = 0
  for _, entry in ipairs(t.logs) do
    count = count + (entry.message:find(words, 1, true) and 1 or 0)
  end
  return count
end

-- Nothing more is published, however long the workers run.
local function assert_settled(t)
  local before = #t.broker.published
  t:advance "10m"
  assert.same({ before, {} }, { #t.broker.published, t:failed() })
end

describe("msg:reply", function()
  it("answers once, with the commit of the attempt that succeeds", function()
    local t = shop.start(function(msg)
      double(msg)
      assert(msg.attempt > 1)
    end)
    declare(t)
    call(t, "1", "caller")
    assert.same({}, t:replies "caller")
    t:advance "10s"
    call(t, "1", "caller")
    local replies = t:replies "caller"
    assert.same({ 1, { n = 40 }, "call 1" }, { #replies, replies[1].data, replies[1].properties.correlation_id })
    assert.equal(1, (t.broker:depth "caller"))
    assert_settled(t)
  end)

  it("is dropped and logged if the caller has gone", function()
    local t = shop.start(double)
    call(t, "1", "caller")
    assert.same({ "returned", 1 }, { t:replies("caller")[1].status, logged(t, "a reply was dropped") })
    assert_settled(t)
  end)

  it("outlives its worker, and is then dropped by a scanner if the caller has gone", function()
    local t = shop.start(double)
    t:crash { at = "after" }
    call(t, "1", "caller")
    assert.same({}, t:replies "caller")
    t:advance "30s"
    assert.same({ 1, 1 }, { t:outcome("work", "1").runs, logged(t, "a reply was dropped") })
    assert_settled(t)
  end)

  it("goes to the failed store if the caller's queue keeps refusing it, and can be replayed", function()
    local t = shop.start(double)
    declare(t, { ["x-max-length"] = 1, ["x-overflow"] = "reject-publish" })
    t:publish { queue = "caller", body = "in the way" }
    call(t, "1", "caller")
    t:advance "1m"
    local failure = t:failed()[1]
    assert.same({ "(reply)", "publish" }, { failure.route, failure.stage })
    t.broker:queue("caller"):purge()
    t:replay("(reply)", failure.id)
    t:advance "10s"
    assert.same({ 1, "call 1" }, { t.broker:depth "caller", t:replies("caller")[1].properties.correlation_id })
    assert_settled(t)
  end)

  it("returns false if nobody asked, and refuses a second answer", function()
    local results = {}
    local t = shop.start(function(msg)
      results[#results + 1] = msg:reply "first"
      msg:reply "second"
    end)
    call(t, "1")
    call(t, "2", "caller")
    assert.same({ { false, true }, "done" }, { results, t:outcome("work", "1").status })
    assert.matches("called twice", t:outcome("work", "2").error)
  end)
end)

describe("a message's priority", function()
  local function handled(consumer)
    local order = {}
    local t = shop.start(function(msg)
      order[#order + 1] = msg.id
      moonpost.sleep "1s"
    end, consumer)
    for id, priority in ipairs { 0, 1, 9 } do
      t:send("order", {}, { id = id, properties = { priority = priority } })
    end
    t:advance "5s"
    return order, logged(t, "x-max-priority")
  end

  it("counts on a classic queue that has priorities", function()
    local arguments = { ["x-max-priority"] = 9, ["x-single-active-consumer"] = true }
    local consumer = { queue_type = "classic", arguments = arguments, concurrency = 1, prefetch = 1 }
    assert.same({ { "1", "3", "2" }, 0 }, { handled(consumer) })
  end)

  it("is warned of once on another queue", function()
    assert.same({ { "1", "2", "3" }, 1 }, { handled { concurrency = 1, prefetch = 1 } })
  end)
end)
