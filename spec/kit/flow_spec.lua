-- Deferring, staged cancels, debounce, backoff and batches, on the virtual clock.

local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

describe("`msg:defer`", function()
  for name, keys in pairs { plain = { retry = {} }, ordered = { retry = {}, ordered = true } } do
    it(("costs a %s consumer no attempt, and keeps the steps"):format(name), function()
      local steps, runs = 0, 0
      local t = shop.start(function(msg)
        runs = runs + 1
        msg:step("first", function()
          steps = steps + 1
        end)
        if runs < 4 then
          pcall(msg.defer, msg, "1m", "not yet")
        end
      end, keys)
      local id = t:send("order", {}, { key = "A" })
      t:advance "150s"
      assert.equal(3, runs)
      t:advance "31s"
      assert.same({ { "done", 1, 4 }, 1 }, { shop.outcome(t, id), steps })
    end)
  end
end)

it("`msg:cancel` withdraws earlier delayed sends with the commit, and only then", function()
  local t = shop.start(function(msg)
    msg:cancel("done", "reminder")
    msg:send("done", { from = "handler" }, { id = "reminder", delay = "2h" })
    assert(not msg.data.fails)
  end, { retry = {} }, { partitions = 4 })
  t:send("done", { from = "first" }, { id = "reminder", delay = "1h" })
  t:send("order", { fails = true })
  t:advance "61m"
  t:send("done", { from = "second" }, { id = "reminder", delay = "1h" })
  t:send("order", {})
  t:advance "3h"
  local sent = t:sent "done"
  assert.same({ 2, "first", "handler" }, { #sent, sent[1].data.from, sent[2].data.from })
end)

describe("a debounced send", function()
  local function edit(t, version, key, max)
    return t:send("order", { version = version }, { debounce = { key = key or "doc", wait = "5s", max = max } })
  end

  local function versions(t)
    local found = {}
    for index, sent in ipairs(t:sent "order") do
      found[index] = sent.data.version
    end
    return found
  end

  it("goes out once for each burst, with its last data", function()
    local t = shop.start(function() end)
    for version = 1, 3 do
      edit(t, version)
      t:advance "4s"
    end
    edit(t, 10, "other")
    t:advance "2s"
    assert.same({ 3 }, versions(t))
    local id = edit(t, 4)
    t:advance "6s"
    assert.same({ { 3, 10, 4 }, "done" }, { versions(t), t:outcome("work", id).status })
  end)

  it("waits no longer than `max`", function()
    local t = shop.start(function() end)
    for version = 1, 7 do
      edit(t, version, nil, "10s")
      t:advance "3s"
    end
    t:advance "5s"
    assert.same({ 4, 7 }, versions(t))
  end)

  it("is not overwritten by a call that is repeated", function()
    local t, first = shop.start(function() end), nil
    function t.redis.monitor(words)
      first = first or words[1] == "EVALSHA" and table.concat(words):find '"version":1' and words or nil
    end
    edit(t, 1)
    edit(t, 2)
    assert.equal(1, t.redis:call(table.unpack(first)))
    t:advance "6s"
    assert.same({ 2 }, versions(t))
  end)

  it("can be staged", function()
    local t = shop.start(function(msg)
      msg:send("done", msg.data, { debounce = { key = "doc", wait = "5s" } })
    end, nil, { partitions = 4 })
    for version = 1, 3 do
      t:send("order", { version = version })
      t:advance "1s"
    end
    t:advance "1m"
    assert.same({ 1, 3 }, { #t:sent "done", t:sent("done")[1].data.version })
  end)

  it("takes no id", function()
    local t = shop.start(function() end)
    assert.error_matches(function()
      t:send("order", {}, { id = 1, debounce = { key = "doc", wait = "5s" } })
    end, "`id` cannot be given with `debounce`")
  end)
end)

it("`key`, `debounce` and `msg:cancel` are refused by name in a handler while a worker of 0.1.0 is live", function()
  local refusals = {}
  local t = shop.start(function(msg)
    refusals[1] = select(2, pcall(msg.send, msg, "done", {}, { key = 1 }))
    refusals[2] = select(2, pcall(msg.send, msg, "done", {}, { debounce = { key = 1, wait = "1s" } }))
    refusals[3] = select(2, pcall(msg.cancel, msg, "done", "x"))
  end)
  t.redis:call("HSET", "{shop:0}:workers", "old", '{"id":"old","consumers":{}}')
  t.redis:call("ZADD", "{shop:0}:workers:until", t.redis:milliseconds() + 5000, "old")
  t:send("order", {})
  t:drain()
  for index, feature in ipairs { "a send with `key`", "`debounce`", "msg:cancel" } do
    assert.matches(feature .. " cannot work while old runs Moonpost 0.1", tostring(refusals[index]), 1, true)
  end
  t:advance "10s"
  t:send("order", {})
  t:advance "2s"
  assert.equal(2, #t:sent "done")
end)

describe("a backoff rule", function()
  local function waits(retry)
    local times = {}
    local t = shop.start(function()
      times[#times + 1] = moonpost.time()
      error "no"
    end, { retry = retry })
    t:send("order", {})
    t:advance "1h"
    for index = 1, #times - 1 do
      times[index] = math.floor((times[index + 1] - times[index]) * 100 + 0.5) / 100
    end
    table.remove(times)
    return times, t
  end

  it("grows to its `max`, for its number of attempts", function()
    assert.same({ 1, 3, 9, 10 }, (waits { first = "1s", factor = 3, max = "10s", attempts = 5 }))
  end)

  it("with jitter spreads the waits, and makes no wait queue", function()
    local found, t = waits { first = "10s", factor = 1, attempts = 30, jitter = 0.2 }
    table.sort(found)
    assert.is_true(found[1] >= 8 and found[1] < 9 and found[29] > 11 and found[29] <= 12.01)
    for name in pairs(t.broker.queues) do
      assert.is_nil(name:find "%.wait%.")
    end
  end)
end)

describe("a batch handler", function()
  local function start(each, keys)
    local sizes = {}
    keys = keys or {}
    keys.batch = { size = 8, wait = "1s" }
    local t = shop.start(function(msgs)
      sizes[#sizes + 1] = #msgs
      for _, msg in ipairs(msgs) do
        msg:write("RPUSH", "done", msg.id)
        each(msg)
      end
    end, keys)
    return t, sizes
  end

  local function publish(t, count)
    for id = 1, count do
      t:publish { exchange = "orders", routing_key = "order", id = id, data = { n = id } }
    end
  end

  local function done(t)
    local ids = t.redis:call("LRANGE", "done", 0, -1)
    table.sort(ids)
    return table.concat(ids, " ")
  end

  it("gets full lists at once, and the rest after `wait`", function()
    local t, sizes = start(function() end)
    publish(t, 19)
    t:drain()
    assert.same({ 8, 8 }, sizes)
    t:advance "1s"
    assert.same({ { 8, 8, 3 }, 19 }, { sizes, t.redis:call("LLEN", "done") })
  end)

  it("is split until the message at fault is alone, which keeps the steps and charges only that one", function()
    local steps = 0
    local t, sizes = start(function(msg)
      msg:step("once each", function()
        steps = steps + 1
      end)
      assert(msg.id ~= "6", "bad")
    end, { retry = {} })
    publish(t, 8)
    t:drain()
    assert.same({ { 8, 4, 4, 2, 1, 1, 2 }, 8, "1 2 3 4 5 7 8" }, { sizes, steps, done(t) })
    assert.same({ 1, "6", 1 }, { #t:failed(), t:failed()[1].id, t:failed()[1].attempts })
  end)

  it("lets each message reject, retry or defer alone, and goes on with the others", function()
    local deferred
    local t, sizes = start(function(msg)
      if msg.id == "1" then
        msg:reject "no"
      elseif msg.id == "2" and msg.attempt == 1 then
        msg:retry "5s"
      elseif msg.id == "3" and not deferred then
        deferred = true
        msg:defer "5s"
      end
    end)
    publish(t, 8)
    t:drain()
    assert.same({ { 8 }, "4 5 6 7 8" }, { sizes, done(t) })
    t:advance "10s"
    assert.same({ "2 3 4 5 6 7 8", 2, 1 }, { done(t), shop.outcome(t, 2)[2], shop.outcome(t, 3)[2] })
    assert.matches("rejected: no", t:failed()[1].error)
  end)

  it("is not split for a body that will not decode, nor for an outage", function()
    local t, sizes = start(function(msg)
      local _ = msg.data
      moonpost.redis.call "PING"
    end, { retry = {} })
    t:publish { exchange = "orders", routing_key = "order", id = "bad", body = "{" }
    publish(t, 7)
    t:drain()
    assert.same({ { 8, 7 }, 1 }, { sizes, #t:failed() })

    t, sizes = start(function()
      moonpost.sleep "100ms"
      moonpost.redis.call "PING"
    end, { retry = {} })
    publish(t, 8)
    t:drain()
    t:down "redis"
    t:advance "1m"
    t:up "redis"
    t:advance "10s"
    assert.same({ { 8, 8 }, "1 2 3 4 5 6 7 8" }, { sizes, done(t) })
  end)

  it("does not get the messages that `validate` refuses", function()
    local t, sizes = start(function() end, {
      validate = function(data)
        return data.n > 2
      end,
    })
    t:publish { exchange = "orders", routing_key = "order", id = "bad", body = "{" }
    publish(t, 7)
    t:drain()
    assert.same({ { 5 }, "3 4 5 6 7", 3 }, { sizes, done(t), #t:failed() })
  end)

  it("with `ordered` gets one message of each key in a list", function()
    local t, sizes = start(function() end, {
      ordered = true,
      key = function(msg)
        return (msg.data.n + 1) % 2
      end,
    })
    publish(t, 6)
    t:advance "10s"
    assert.same({ { 2, 2, 2 }, { "1", "2", "3", "4", "5", "6" } }, { sizes, t.redis:call("LRANGE", "done", 0, -1) })
  end)
end)

it("options that cannot work together are refused, with the reason", function()
  for words, keys in pairs {
    ["one message at a time"] = { ordered = true, per_key = { concurrency = 2 } },
    ["needs `concurrency` or `rate`"] = { per_key = {} },
    ["lets messages pass"] = { ordered = true, queue_type = "classic", arguments = { ["x-max-priority"] = 5 } },
    ["a wait queue has one delay"] = { retry = { first = "1s", jitter = 0.1 }, retry_in = "queue" },
    ['true, false or "skip_failed"'] = { ordered = "yes" },
  } do
    assert.error_matches(function()
      require("moonpost.app").settle(shop.app(print, keys))
    end, words, 1, true)
  end
end)
