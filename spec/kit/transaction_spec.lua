local Inbox = require "moonpost.message.inbox"
local databases = require "spec.support.databases"
local list = require "moonpost.testing.list"
local moonpost = require "moonpost"
local shop = require "spec.kit.shop"
local support = require "spec.support"

local sql = moonpost.sql
local SCHEMA = [[
-- Two accounts; the semicolon in this comment ends nothing.
CREATE TABLE accounts (id integer PRIMARY KEY, n integer NOT NULL);
INSERT INTO accounts VALUES (1, 0), (2, 0);
]]
local ADD = "UPDATE accounts SET n = n + 1 WHERE id = ?"

local function sent_ids(t)
  local ids, seen = {}, {}
  for _, message in ipairs(t:sent "done") do
    ids[#ids + 1], seen[message.id] = not seen[message.id] and message.id or nil, true
  end
  return ids
end

-- What the same specs show with stubs, on PostgreSQL and on MySQL.
for _, dialect in ipairs { "stubs", table.unpack(databases.DIALECTS) } do
  describe("msg:transaction with " .. dialect, function()
    local t, calls, results

    local function book(msg)
      local result = msg:transaction("book", function(tx)
        calls = calls + 1
        tx.execute(ADD, 1)
        msg:write("INCR", "booked")
        return { sent = msg:send("done", { order = msg.id }) }
      end)
      results[#results + 1] = result.sent
    end

    local function start(handler, consumer, more, workers)
      local real = dialect ~= "stubs" and { url = databases.shared(dialect).url } or nil
      if real then
        real.schema = support.write(support.folder() .. "/schema.sql", SCHEMA)
      end
      calls, results = 0, {}
      t = shop.launch { app = shop.app(handler, consumer, more), sql = real, workers = workers }
      if not real then
        t.sql:stub "UPDATE accounts"
      end
    end

    local function total()
      local count = 0
      for _, query in ipairs(dialect == "stubs" and t.sql.queries or {}) do
        count = count + (query.status == "committed" and 1 or 0)
      end
      return dialect == "stubs" and count or tonumber(t.sql:one("SELECT sum(n) AS n FROM accounts").n)
    end

    local function assert_once()
      assert.same({ 1, "1" }, { total(), t.redis:call("GET", "booked") })
      assert.same({ results[#results] }, sent_ids(t))
      assert.same({}, t:failed())
    end

    it("commits once wherever its worker dies", function()
      start(book, { crashes = 10 })
      for _, at in ipairs { "before", "unrecorded", "after" } do
        t:crash { step = "book", at = at }
      end
      t:crash { at = "unrecorded" }
      t:send("order", {}, { id = "a" })
      t:advance "5m"
      assert_once()
      assert.same({ "done", 2 }, { t:outcome("work", "a").status, calls })
    end)

    it("commits once for a message without an id", function()
      start(book)
      t:crash { step = "book", at = "after" }
      t:publish { exchange = "orders", routing_key = "order", body = "{}" }
      t:advance "5m"
      assert_once()
    end)

    it("commits once when Redis loses everything, and its sends go out under the same ids", function()
      start(book)
      t:send("order", {}, { id = "a" })
      t:drain()
      t.redis:call "FLUSHALL"
      t:send("order", {}, { id = "a" })
      t:advance "1m"
      assert_once()
      assert.same({ 1, 2, results[1] }, { calls, #t:sent "done", results[2] })
    end)

    it("commits once when two runs overlap", function()
      start(function(msg)
        msg:transaction("book", function(tx)
          calls = calls + 1
          tx.execute(ADD, 1)
          moonpost.sleep "5s"
        end)
        results[#results + 1] = msg.id
      end, { concurrency = 1, prefetch = 1 }, nil, 2)
      t:send("order", {}, { id = "a" })
      t:drain()
      t.redis:call "FLUSHALL"
      t:send("order", {}, { id = "a" })
      t:advance "1m"
      assert.same({ 1, 1, 2 }, { total(), calls, #results })
    end)

    it("commits once, in one attempt, when the commit's answer is lost", function()
      start(book)
      if dialect == "stubs" then
        t.sql:stub("COMMIT", { fail = "reset" }, {})
      else
        t.sql:lose_answer "COMMIT"
      end
      t:send("order", {}, { id = "a" })
      t:drain()
      assert_once()
      assert.same({ 1, { "done", 1, 1 } }, { calls, shop.outcome(t, "a") })
    end)

    it("waits, free of charge, while the database is away", function()
      start(book, { retry = {} })
      t:down "sql"
      t:send("order", {}, { id = "a" })
      t:advance "5m"
      t:up "sql"
      t:advance "1m"
      assert_once()
    end)

    it("takes back what a function staged before it failed, in its tasks too", function()
      start(function(msg)
        assert.is_false(pcall(msg.transaction, msg, "first", function()
          sql.execute(ADD, 1)
          moonpost.spawn(msg.send, msg, "done", {}):join()
          return nil, "no"
        end))
        book(msg)
      end)
      t:send("order", {}, { id = "a" })
      t:drain()
      assert_once()
    end)

    it("prunes old rows, but not that of an unresolved failure", function()
      local mended = false
      start(function(msg)
        book(msg)
        assert(mended or msg.id ~= "failing")
      end, { retry = {}, dedupe = "1s" }, { inbox = { keep = "3h" } })
      t:send("order", {}, { id = "failing" })
      t:send("order", {}, { id = "old" })
      t:advance "4h"
      t:advance "1m"
      mended = true
      t:replay("work", "failing")
      t:drain()
      assert.same({ "done", 2 }, { t:outcome("work", "failing").status, total() })
      t:send("order", {}, { id = "old" })
      t:drain()
      assert.equal(3, total())
    end)

    it("keeps the row of a workflow that sleeps for longer than `keep`", function()
      start(function(msg)
        book(msg)
        msg:sleep("rest", "5h")
      end, { retry = {} }, { inbox = { keep = "3h" } })
      t:send("order", {}, { id = "a" })
      t:advance "4h"
      t:advance "1m"
      t:advance "2h"
      assert_once()
      assert.same({ "done", 1 }, { t:outcome("work", "a").status, calls })
    end)

    it("takes a list in one transaction, less what was done before and what the function rejects", function()
      local mended, lists = false, {}
      start(function(msgs)
        msgs:transaction("book", function(tx, fresh)
          local ids = {}
          for index, msg in ipairs(fresh) do
            ids[index] = msg.id
            tx.execute(ADD, 1)
            msg:send("done", { order = msg.id })
            if msg.id == "bad" and not mended then
              msg:reject "not yet"
            end
          end
          lists[#lists + 1] = table.concat(ids, " ")
        end)
      end, { batch = { size = 10, wait = "1s" } })
      for _, ids in ipairs { { "a", "b" }, { "a", "c", "bad", "d" } } do
        t.redis:call "FLUSHALL"
        for _, id in ipairs(ids) do
          t:send("order", {}, { id = id })
        end
        t:advance "5s"
      end
      assert.same({ "a b", "c bad d", "c d" }, lists)
      assert.same({ 4, 4, 5 }, { total(), #sent_ids(t), #t:sent "done" })
      mended = true
      t:replay("work", "bad")
      t:advance "5s"
      assert.same({ 5, "bad" }, { total(), lists[4] })
    end)

    if dialect ~= "stubs" then
      it("runs the loser of a deadlock again, in the same attempt", function()
        start(function(msg)
          msg:transaction("move", function(tx)
            calls = calls + 1
            msg:send("done", {})
            tx.execute(ADD, msg.data.first)
            moonpost.sleep "1s"
            tx.execute(ADD, 3 - msg.data.first)
          end)
        end)
        t:send("order", { first = 1 }, { id = "a" })
        t:send("order", { first = 2 }, { id = "b" })
        t:advance "5s"
        assert.same({ 4, 3, 2 }, { total(), calls, #t:sent "done" })
        assert.same({ { "done", 1, 1 }, { "done", 1, 1 } }, { shop.outcome(t, "a"), shop.outcome(t, "b") })
      end)

      it("prunes a large inbox in small steps, one after the other", function()
        start(book, { retry = {} }, { inbox = { keep = "3h" } })
        local rows, sizes = {}, {}
        for index = 1, 1100 do
          rows[index] = { ("%028x"):format(index), "shop", "work", "book", 0 }
        end
        t.sql:execute("INSERT INTO moonpost_inbox (identity, app, consumer, name, run) VALUES ?", rows)
        local change = Inbox.change
        stub(Inbox, "change", function(inbox, kind, keys)
          sizes[#sizes + 1] = kind == "delete" and #keys or nil
          return change(inbox, kind, keys)
        end)
        finally(function()
          Inbox.change = change
        end)
        t:advance "182m"
        assert.same({ { 500, 500, 100 }, {} }, { sizes, t.sql:query "SELECT name FROM moonpost_inbox" })
      end)

      it("goes from a row in one database to a row in another", function()
        start(function(msg)
          msg:transaction("copy", function()
            sql.database("other").execute("INSERT INTO copies VALUES (?)", msg.data.n)
          end, { database = "other" })
        end, nil, { databases = "other", tables = { out = {} } })
        local other = t.sql:database "other"
        other:execute "CREATE TABLE copies (n integer)"
        t.sql:insert { route = "order", body = { n = 7 }, due_at = t:time() + 3600 }
        t:advance "59m"
        assert.same({}, other:query "SELECT n FROM copies")
        t:advance "2m"
        assert.same({ { n = 7 } }, other:query "SELECT n FROM copies")
        assert.same({ 1, 1 }, { t.sql:rows()[1].status, #other:query "SELECT name FROM moonpost_inbox" })
      end)

      it("waits for a table that is missing, and names the command", function()
        start(book, { retry = {} })
        t.sql:execute "ALTER TABLE moonpost_inbox RENAME TO elsewhere"
        t:send("order", {}, { id = "a" })
        t:advance "40s"
        assert.matches("moonpost schema %-%-inbox %-%-apply", moonpost.json.encode(t.logs))
        t.sql:execute "ALTER TABLE elsewhere RENAME TO moonpost_inbox"
        t:advance "40s"
        assert_once()
      end)
    end
  end)
end

describe("msg:transaction", function()
  local function start(fn, consumer)
    local t = shop.start(function(msg)
      msg:transaction("book", function(tx)
        return fn(tx, msg)
      end)
    end, consumer or { retry = {} })
    t.sql:stub "UPDATE accounts"
    return t
  end

  local function add(tx, msg)
    tx.execute(ADD, 1)
    msg:send("done", {})
  end

  local function failure(t)
    t:send("order", {}, { id = "a" })
    t:advance "5m"
    return t:failed()[1].error
  end

  it("is charged for a refused statement", function()
    local t = start(add)
    t.sql:stub("UPDATE accounts", { error = "no such column", sqlstate = "42703" })
    assert.matches("no such column", failure(t))
    assert.equal(1, #t.sql.queries)
  end)

  for cause, reply in pairs { conflicts = { error = "again", sqlstate = "40001" }, breaks = { fail = "reset" } } do
    it("is charged for a statement that always " .. cause, function()
      local t = start(add)
      t.sql:stub("UPDATE accounts", reply)
      assert.matches("again", failure(t):gsub("lost PostgreSQL", "again"))
      assert.same({ 5, 0 }, { #t.sql.queries, #t:sent "done" })
    end)
  end

  it("is charged for a slow statement, but not when the database has stopped answering", function()
    local t = start(add, { retry = {}, timeout = "5s" })
    t.sql:stub("UPDATE accounts", { fail = "stall" })
    assert.matches("timed out", failure(t))
    t.sql:stub("UPDATE accounts", { fail = "stall" }, {})
    t:send("order", {}, { id = "b" })
    t:advance "1s"
    t.sql.away = true
    t:advance "1m"
    t:up "sql"
    t:advance "1m"
    assert.equal("done", t:outcome("work", "b").status)
  end)

  it("rolls back a result that cannot be kept", function()
    local t = start(function(tx)
      tx.execute(ADD, 1)
      return ("x"):rep(70000)
    end)
    assert.matches("cannot be kept as JSON", failure(t))
    assert.equal("rolled back", t.sql.queries[1].status)
  end)

  it("refuses a step inside it, and to be inside a step or a transaction", function()
    assert.matches(
      "msg:step cannot be called inside msg:transaction",
      failure(start(function(_, msg)
        msg:step("inner", print)
      end))
    )
    for _, around in ipairs { "step", "transaction" } do
      local t = shop.start(function(msg)
        local function inner()
          msg:transaction("book", print)
        end
        return around == "step" and msg:step("outer", inner) or sql.transaction(inner)
      end, { retry = {} })
      assert.matches("inside a step or another transaction", failure(t))
    end
  end)

  it("holds its delivery until its sends are confirmed, so that a loss of Redis cannot take them", function()
    local t = start(add)
    t.broker.fate = function(message)
      return message.routing_key == "done" and "nack" or nil
    end
    t:send("order", {}, { id = "a" })
    t:advance "500ms"
    t.redis:call "FLUSHALL"
    t:crash()
    t.broker.fate = nil
    t:advance "1m"
    assert.same({ "done", 1 }, { t:outcome("next", t:sent("done")[1].id).status, #t.sql.queries })
  end)

  it("keeps a redelivery until a scanner has published what its dead worker left in Redis", function()
    local t = shop.start(function(msg)
      msg:transaction("book", function()
        msg:send("done", {})
      end)
    end, nil, { inbox = {} })
    t:crash { at = "after" }
    t:send("order", {}, { id = "a" })
    t:advance "2s"
    assert.same({}, t:sent "done")
    t.redis:call "FLUSHALL"
    t:advance "1m"
    assert.equal(1, #t:sent "done")
  end)

  it("commits a list of messages without ids once, and an outage splits nothing", function()
    local sizes = {}
    local t = shop.start(function(msgs)
      sizes[#msgs] = true
      msgs:transaction("book", function(tx, fresh)
        tx.execute("INSERT INTO seen VALUES (?)", #fresh)
      end)
    end, { retry = {}, batch = { size = 3, wait = "1m" } })
    t.sql:stub "INSERT INTO seen"
    t:down "sql"
    for _ = 1, 3 do
      t:publish { exchange = "orders", routing_key = "order", body = "{}" }
    end
    t:advance "2m"
    t:crash { step = "book", at = "after" }
    t:up "sql"
    t:advance "5m"
    assert.same({ { [3] = true }, 1, { 3 }, {} }, { sizes, #t.sql.queries, t.sql.queries[1].values, t:failed() })
  end)

  it("stages a keyed send, a delayed one and a reply again, as they were", function()
    local t = start(function(_, msg)
      msg:send("done", { n = 1 }, { key = "k" })
      msg:send("done", { n = 2 }, { delay = "10m", headers = { why = "later" } })
      msg:reply { n = 3 }
    end)
    t:crash { step = "book", at = "after" }
    t:send("order", {}, { id = "a", properties = { reply_to = "shop.next" } })
    t:advance "5m"
    assert.same({ 1, 1 }, {
      #t:sent "done",
      #list.filter(t.broker.published, function(publish)
        return publish.routing_key == "shop.next"
      end),
    })
    t:advance "10m"
    assert.same({ { n = 2 }, "later" }, { t:sent("done")[2].data, t:sent("done")[2].headers.why })
  end)

  it("refuses an inbox that is kept for less time than the retries take", function()
    local _, err = pcall(shop.start, print, nil, { inbox = { keep = "1m" } })
    assert.matches("inbox.keep: must outlast the retries of consumers.next", tostring(err))
  end)
end)
