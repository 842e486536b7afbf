-- What an operator, and a spec, can see of keys that wait and of messages that defer.

local guard = require "moonpost.app.guard"
local keys = require "moonpost.operations.keys"
local shop = require "spec.kit.shop"
local status = require "moonpost.operations.status"
local trace = require "moonpost.operations.trace"

local function look(t, fn, ...)
  local arguments = { ... }
  return t:run(function()
    return fn(guard.scope().worker, table.unpack(arguments))
  end)
end

local function work_of(t)
  local seen = look(t, status.read, 5)
  return seen.consumers[2], seen
end

local function troubles(t)
  local found = {}
  keys.troubles(function(_, _, title)
    found[#found + 1] = title
  end, select(2, work_of(t)))
  return found
end

local function publish(t, key, count)
  for n = 1, count do
    t:publish { exchange = "orders", routing_key = "order", key = key, id = key .. n, data = {} }
  end
end

-- The first message of key A fails for good, and that of key B waits for a retry.
local function stuck(consumer)
  consumer.ordered = true
  local t = shop.start(function(msg)
    if msg.id == "A1" then
      msg:reject "no such order"
    end
    assert(msg.id ~= "B1", "not yet")
  end, consumer, { partitions = 4 })
  publish(t, "A", 3)
  publish(t, "B", 4)
  t:advance "2s"
  return t
end

describe("a key that waits", function()
  it("shows in the overview and in a trace, with the failure that holds it, until it is released", function()
    local t = stuck {}
    local work, seen = work_of(t)
    assert.same({ 7, 1, 4, 0, false }, { work.parked, work.held_keys, work.longest_line, work.retrying, work.full })
    local held, long = table.unpack(seen.lines[1].lines)
    assert.same({ "A", 3, "A1", "B", 4 }, { held.key, held.length, held.held_by.id, long.key, long.length })
    assert.matches("no such order", held.held_by.error)
    assert.same({ "A failure holds a key of work" }, troubles(t))

    local entry = look(t, trace.read, "A3").consumers[1]
    assert.same({ "parked", "A", "A1" }, { entry.status, entry.line.key, entry.line.held_by.id })
    assert.same({ "parked", "retrying" }, { t:outcome("work", "A3").status, t:outcome("work", "B1").status })

    assert.error_matches(function()
      t:release("work", "B")
    end, 'no failure holds key "B"')
    t:release("work", "A")
    t:drain()
    assert.same({ "failed", "done" }, { t:outcome("work", "A1").status, t:outcome("work", "A3").status })
    assert.same({ 4, {} }, { work_of(t).parked, troubles(t) })
  end)

  it("shows that its consumer has reached `max_parked`", function()
    local t = stuck { max_parked = { count = 5 } }
    assert.same({ true, "work has reached max_parked" }, { work_of(t).full, troubles(t)[1] })
  end)

  it("is reported when no worker can become its queue's reader", function()
    local t = shop.start(function() end)
    local other = { name = "other", consumers = { tap = { queue = "shop.work", declare = false, handler = print } } }
    local rival = shop.launch { app = other, beside = t }
    t:reload(shop.app(function() end, { ordered = true }))
    t:advance "5s"
    assert.same({ "No worker reads the queue of work" }, troubles(t))
    rival:stop()
    t:advance "5s"
    assert.same({}, troubles(t))
  end)

  it("is reported when its consumer is removed, and goes on when that is back", function()
    local t, without = stuck {}, shop.app(print, nil, { partitions = 4 })
    without.consumers.work = nil
    t:reload(without)
    t:advance "2s"
    assert.same({ "The old consumer work has messages parked" }, troubles(t))
    t:reload(shop.app(function() end, nil, { partitions = 4 }))
    t:advance "6m"
    assert.same({ 0, "done" }, { work_of(t).parked, t:outcome("work", "A3").status })
  end)
end)

it("sends that wait in their key's line count with the outbox, and can be traced", function()
  local t = shop.start(function() end)
  t:down "rabbitmq"
  t:send("order", {}, { id = "first", key = "A" })
  t:advance "90s"
  t:send("order", {}, { id = "second", key = "A" })
  local outbox = look(t, status.read, 5, "it is away").outbox
  assert.same({ 2, 2 }, { outbox.records, outbox.keyed })
  assert.near(90, outbox.age, 1)
  local found = look(t, trace.read, "second").outbox
  assert.same({ 1, "order", "A" }, { #found, found[1].route, found[1].line.key })
end)

for name, consumer in pairs { plain = {}, ordered = { ordered = true } } do
  it(("a message that a %s consumer defers for ever is found without its id, until it ends"):format(name), function()
    local ending
    local t = shop.start(function(msg)
      if not ending then
        msg:defer("1m", "the account is locked")
      elseif msg.id == "B1" then
        msg:reject()
      end
    end, consumer)
    publish(t, "A", 1)
    t:advance "90s"
    publish(t, "B", 1)
    t:advance "1m"
    local oldest = look(t, keys.list, 1).deferred
    assert.same({ 1, "A1", 3, 2 }, { #oldest, oldest[1].id, oldest[1].count, work_of(t).deferred })
    assert.matches("the account is locked", oldest[1].reason)
    assert.near(150, work_of(t).deferred_age, 1)
    local entry, outcome = look(t, trace.read, "A1").consumers[1], t:outcome("work", "A1")
    assert.same(
      { "deferred", 3, "deferred", 3 },
      { entry.status, entry.deferred.count, outcome.status, outcome.deferrals }
    )
    ending = true
    t:advance "61s"
    assert.same({}, t.redis:call("KEYS", "*:deferred:*"))
  end)
end
