local Store = require "moonpost.roles.scanner.tables.store"
local moonpost = require "moonpost"
local shop = require "spec.kit.shop"
local task = require "moonpost.async.task"

local function app(more, handler)
  more = more or {}
  more.tables = more.tables or { orders = {} }
  return shop.app(handler or function() end, nil, more)
end

local function state(t, index)
  local row = t.sql:rows()[index or 1]
  return { row.status, row.attempts }
end

describe("the table scanner", function()
  it("publishes a row at once, a later one when it is due, and prunes both after `keep`", function()
    local t = shop.launch { app = app { tables = { orders = { keep = "1d", poll = "1h" } } }, workers = 3 }
    local start = t:time()
    t.sql:insert { route = "order", body = { n = 1 }, id = 1, headers = { tenant = "acme" } }
    t.sql:insert { route = "order", body = "plain", due_at = start + 600 }
    t:advance "23h"
    local sent = t:sent "order"
    assert.same({ 2, "1", { n = 1 }, "acme" }, { #sent, sent[1].id, sent[1].data, sent[1].headers.tenant })
    assert.same({ "text/plain", 2 }, { sent[2].properties.content_type, #t.sql:rows() })
    assert.near(start, sent[1].time, 0.01)
    assert.near(start + 600, sent[2].time, 0.01)
    t:advance "2h"
    assert.same({}, t.sql:rows())
  end)

  it("sends what a handler inserts in a transaction, unless that rolls back", function()
    local t = shop.launch {
      app = app(nil, function(msg)
        moonpost.sql.transaction(function(tx)
          tx.execute("INSERT INTO moonpost_messages (route, id, body) VALUES ('done', ?, '{}')", msg.attempt)
          assert(msg.attempt == 2, "not yet")
        end)
      end),
    }
    t:send("order", {})
    t:advance "1m"
    assert.same({ 1, "2" }, { #t:sent "done", t:sent("done")[1].id })
  end)

  it("spends the route's retries on nacks, and gives status 2 only once the failure is safe", function()
    local t = shop.launch { app = app() }
    function t.broker.fate()
      return "nack"
    end
    local id = t.sql:insert { route = "order", body = "{}" }
    t:advance "2s"
    assert.same({ 0, 2 }, state(t))
    t:down "redis"
    t:advance "1m"
    assert.same({ 0, 3 }, state(t))
    t:up "redis"
    t:advance "1m"
    assert.same({ 2, 4 }, state(t))
    t.broker.fate = nil
    t:replay("order", id)
    t:drain()
    assert.same({ { "done", 1, 1 }, {} }, { shop.outcome(t, id), t:failed() })
  end)

  it("sets aside each kind of bad row with its reason, and never replays a body that it could not copy", function()
    local t = shop.launch { app = app { limits = { body = "1KiB" } } }
    local reasons = {
      ["not a JSON object"] = { route = "order", body = "", headers = "{" },
      ["the headers have more than"] = { route = "order", body = "", headers = { a = ("x"):rep(200000) } },
      ["cannot be sent"] = { route = "order", body = "", headers = { [("k"):rep(300)] = 1 } },
      ["is not an id"] = { route = "order", body = "", id = "" },
      ["the id has 300 bytes"] = { route = "order", body = "", id = ("x"):rep(300) },
      ['unknown route ""'] = { route = "", body = "" },
      ["limits.body"] = { route = "order", body = ("x"):rep(2000) },
    }
    for _, row in pairs(reasons) do
      t.sql:insert(row)
    end
    local good = t.sql:insert { route = "order", body = "", headers = "" }
    t:drain()
    for reason in pairs(reasons) do
      assert.same({ reason, 1 }, { reason, #t:failed { error = reason } })
    end
    assert.same({ 2, 0 }, state(t))
    assert.same({ { "done", 1, 1 }, 1 }, { shop.outcome(t, good), #t:sent "order" })
    assert.is_nil(t:failed({ error = "limits.body" })[1].route)
  end)

  it("loses no attempt to a broker that is down or blocked", function()
    local t = shop.launch { app = app { tables = { orders = { poll = "1h" } } } }
    t:down "rabbitmq"
    local first = t.sql:insert { route = "order", body = "" }
    t:advance "10m"
    t:up "rabbitmq"
    t:advance "1s"
    assert.same({ "done", 1, 1 }, shop.outcome(t, first))
    t.broker:block()
    local second = t.sql:insert { route = "order", body = "" }
    t:advance "10m"
    assert.same({ 0, 0 }, state(t, 2))
    t.broker:unblock()
    t:advance "1s"
    assert.same({ { "done", 1, 1 }, { 1, 0 } }, { shop.outcome(t, second), state(t, 2) })
  end)

  it("records a confirm once the database is back, without publishing again", function()
    local t = shop.launch { app = app() }
    function t.broker.fate()
      t.sql:down()
    end
    t.sql:insert { route = "order", body = "" }
    t:advance "5s"
    assert.same({ 0, 0 }, state(t))
    t:up "sql"
    t:advance "1m"
    assert.same({ { 1, 0 }, 1 }, { state(t), #t:sent "order" })
  end)

  it("leaves the rows of a scanner that died to the next, and they commit once", function()
    local t = shop.launch { app = app() }
    function t.broker.fate()
      t.broker.fate = nil
      t.sql:down()
    end
    local id = t.sql:insert { route = "order", body = "" }
    t:drain()
    t:crash()
    t:up "sql"
    t:advance "1m"
    assert.same({ { 1, 0 }, 2, { "done", 1, 1 } }, { state(t), #t:sent "order", shop.outcome(t, id) })
  end)

  it("gives a row on a check route its checks", function()
    local t = shop.launch { app = app { routes = { order = { exchange = "orders", delivery = "check" } } } }
    function t.broker.fate(message)
      return message.routing_key == "order" and "return" or nil
    end
    local id = t.sql:insert { route = "order", body = "{}" }
    t:drain()
    assert.same({ { 1, 0 }, "pending" }, { state(t), t:outcome("work", id).status })
    t.broker.fate = nil
    t:advance "6m"
    assert.same({ "done", 1, 1 }, shop.outcome(t, id))
  end)

  it("follows reloads that remove and add a table, and refuses a name that is none", function()
    local t = shop.launch { app = app() }
    t:reload(app { tables = { other = { table = "outgoing" } } })
    t:drain()
    t.sql:insert { route = "order", body = "", id = "old" }
    t.sql:insert({ route = "order", body = "", id = "new" }, "outgoing")
    t:advance "1m"
    assert.same({ 1, "new" }, { #t:sent "order", t:sent("order")[1].id })
    local _, err = pcall(t.reload, t, app { tables = { other = { table = "a b" } } })
    assert.matches('tables.other.table: "a b" is not a table\'s name', tostring(err))
  end)
end)

describe("rows with a key", function()
  local function start(options)
    local seen = {}
    options.app = shop.app(function(msg)
      seen[#seen + 1] = msg.key == "A" and msg.data.n or nil
    end, { ordered = true }, { tables = { orders = { poll = "1h" } } })
    return shop.launch(options), seen
  end

  local function insert(t, count)
    local numbers = {}
    for n = 1, count do
      numbers[n] = n
      t.sql:insert { route = "order", key = "A", body = { n = n } }
    end
    return numbers
  end

  it("keep their order through several scanners and a nack, and a delayed one holds nothing up", function()
    local t, seen = start { workers = 3 }
    local refusals = 1
    function t.broker.fate()
      refusals = refusals - 1
      return refusals == 0 and "nack" or nil
    end
    t.sql:insert { route = "order", key = "A", body = { n = 21 }, due_at = t:time() + 30 }
    local numbers = insert(t, 20)
    t:advance "20s"
    assert.same(numbers, seen)
    t:advance "20s"
    assert.same({ 21, 21 }, { seen[21], #t:sent "order" })
  end)

  it("keep their order when a scanner dies with the first ones in hand", function()
    local t, seen = start { workers = 1 }
    local member = t.fleet.members[1]
    function t.redis.monitor(words)
      if words[2] and words[2]:find ":lines$" and words[1] == "SADD" and member then
        member.machine:pause()
        member = nil
      end
    end
    insert(t, 3)
    t:drain()
    assert.same({ {}, 0 }, { seen, t.sql:rows()[1].status })
    t.sql:insert { route = "order", key = "A", body = { n = 4 } }
    t:crash()
    t:advance "1m"
    assert.same({ 1, 2, 3, 4 }, seen)
  end)

  -- A search for one kind of row reads the whole backlog of the other.
  for search, key in pairs { any_keyed = false, claim = "A" } do
    it(("and those without one do not slow each other's backlog (%s)"):format(search), function()
      local t, real, searches = shop.launch { app = app { tables = { orders = { poll = "1h" } } } }, Store[search], 0
      finally(function()
        Store[search] = real
      end)
      Store[search] = function(...)
        local found = real(...)
        searches = searches + 1
        task.sleep(0.3)
        return found
      end
      for _ = 1, 3 * Store.BATCH_ROWS do
        t.sql:insert { route = "done", key = key or nil, body = "{}" }
      end
      t:advance "400ms"
      assert.same({ 3 * Store.BATCH_ROWS, 1 }, { #t:sent "done", searches })
      t.sql:insert { route = "order", key = not key and "A" or nil, body = "{}" }
      t:advance "4s"
      assert.equal(1, #t:sent "order")
    end)
  end

  it("wait while Redis is away, and those without one go on", function()
    local t, seen = start {}
    t:down "redis"
    local numbers = insert(t, 3)
    t.sql:insert { route = "done", body = "{}" }
    t:advance "1m"
    assert.same({ 0, 1 }, { #t:sent "order", #t:sent "done" })
    t:up "redis"
    t:advance "10s"
    assert.same(numbers, seen)
  end)
end)
