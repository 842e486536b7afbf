-- `msg:gather`, and `msg:reply` from its items, on the virtual clock.

local saga = require "spec.kit.saga"
local shop = require "spec.kit.shop"

local status = saga.status

local function double(msg)
  msg:write("INCR", "packed")
  msg:reply(msg.data * 2)
end

-- Returns the kit, and a table that gets what the gather returned.
local function start(list, item, options, more)
  local got = {}
  local app = saga.app(function(msg)
    for name, value in pairs(msg:gather("pack", "item", list, options)) do
      got[name] = value
    end
  end, nil, more, item)
  return shop.launch { app = app, workers = 2 }, got
end

local function numbers(count)
  local list = {}
  for index = 1, count do
    list[index] = index
  end
  return list
end

describe("msg:gather", function()
  for _, partitions in ipairs { 1, 8 } do
    it(("returns each item's reply in its place, past one chunk (%d partitions)"):format(partitions), function()
      local t, got = start(numbers(600), double, nil, { partitions = partitions })
      saga.order(t, "A")
      t:advance "10s"
      assert.same({ 600, 0, 0, 2, 1200 }, { got.done, got.failed, got.pending, got.results[1], got.results[600] })
      assert.same({ "done", "600", {} }, { status(t, "A"), t.redis:call("GET", "packed"), saga.leftovers(t) })
    end)
  end

  it("returns at once for no items", function()
    local t, got = start({}, double)
    saga.order(t, "A")
    assert.same({ done = 0, failed = 0, pending = 0, results = {}, errors = {} }, got)
  end)

  it("counts an item that fails for good, and not its later replay", function()
    local broken = true
    local t, got = start({ 1, 2, 3 }, function(msg)
      assert(msg.data ~= 2 or not broken, "out of stock")
      if msg.data == 3 then
        msg:sleep("slow", "1h")
      end
      double(msg)
    end)
    saga.order(t, "A")
    t:advance "1m"
    broken = false
    t:replay("item", t:failed()[1].id)
    t:advance "1m"
    assert.same({ "waiting", "2" }, { status(t, "A"), t.redis:call("GET", "packed") })
    t:advance "1h"
    assert.same({ 2, 1, { 2, nil, 6 } }, { got.done, got.failed, got.results })
    assert.matches("out of stock", got.errors[2])
    assert.same({}, saga.leftovers(t))
  end)

  it("counts an item once that the broker duplicates", function()
    local t, got = start({ 1, 2, 3 }, double)
    function t.broker.fate()
      return "duplicate"
    end
    saga.order(t, "A")
    t:advance "1m"
    assert.same({ 3, { 2, 4, 6 }, "3" }, { got.done, got.results, t.redis:call("GET", "packed") })
  end)

  it("counts items as failed that no consumer takes", function()
    local t, got = start { 1, 2 }
    saga.order(t, "A")
    t:advance "1d"
    assert.same({ "done", 0, 2 }, { status(t, "A"), got.done, got.failed })
  end)

  it("returns what has come at the timeout, and keeps nothing of what comes later", function()
    local t, got = start({ 1, 2 }, function(msg)
      msg:sleep("work", msg.data .. "h")
      double(msg)
    end, { timeout = "90m" })
    saga.order(t, "A")
    t:advance "3h"
    assert.same({ 1, 1, { 2 }, "2" }, { got.done, got.pending, got.results, t.redis:call("GET", "packed") })
    assert.same({}, saga.leftovers(t))
  end)

  for _, crash in ipairs {
    { consumer = "work", wait = "pack", at = "unrecorded" },
    { consumer = "work", wait = "pack", at = "after" },
    { consumer = "item", at = "unrecorded" },
    { consumer = "item", at = "after" },
  } do
    it(("has each item done once if a worker dies in %s: %s"):format(crash.consumer, crash.at), function()
      local t, got = start({ 1, 2, 3 }, double, nil, { partitions = 4 })
      t:crash(crash)
      saga.order(t, "A")
      t:advance "5m"
      assert.same({ { 2, 4, 6 }, "3", {} }, { got.results, t.redis:call("GET", "packed"), saga.leftovers(t) })
    end)
  end

  it("fails its message alone past 100,000 items, and sends none", function()
    local t = start(numbers(100001), double)
    saga.order(t, "A")
    assert.matches("100001 items, and the limit is 100000", t:failed()[1].error)
    assert.same({}, t:sent "item")
  end)
end)
