local databases = require "spec.support.databases"
local host = require "moonpost.host"
local support = require "spec.support"
local watched = require "spec.support.watched_app"

local ORDER = "routes = { order = { exchange = EXCHANGE } },"
local STOCK = 'consumers = { stock = counting "stock" },'

local function table_with(options)
  return ("tables = { orders = { %s } },"):format(options or 'poll = "20ms"')
end

for _, dialect in ipairs(databases.DIALECTS) do
  describe("a message table on " .. dialect, function()
    local db

    before_each(function()
      db = databases.new(dialect)
    end)

    local function open(fields, env)
      env = env or {}
      env.MOONPOST_SQL_URL = env.MOONPOST_SQL_URL or db.url
      local shop = watched(fields, env)
      shop.app:ok("schema", "--apply")
      return shop
    end

    local function insert(id, route, headers)
      local statement = 'INSERT INTO moonpost_messages (id, route, headers, body) VALUES (?, ?, ?, \'{"s":"月🌙"}\')'
      db:query(statement, id, route or "order", headers)
    end

    local function await_rows(expected)
      support.eventually(function()
        local found = {}
        for _, row in ipairs(db:query "SELECT id, status, attempts FROM moonpost_messages") do
          found[row.id] = { row.status, row.attempts }
        end
        assert.same(expected, found)
      end)
    end

    it("is shared by several scanners, which publish each row once and not before its time", function()
      local shop = open(ORDER .. table_with())
      for _ = 1, 3 do
        shop.app:start("--roles", "scanner")
      end
      insert("first", "order", '{"tenant": "acme", "n": 5}')
      shop:await_depth("tap", 1)
      local first = shop.amqp:get(shop:queue "tap")
      assert.same({ "order", '{"s":"月🌙"}' }, { first.routing_key, first.body })
      local properties = { message_id = "first", content_type = "application/json", delivery_mode = 2 }
      properties.headers = { tenant = "acme", n = 5 }
      assert.same(properties, first.properties)

      db:query "INSERT INTO moonpost_messages (route, body, due_at) VALUES ('order', '', now() + INTERVAL '1' HOUR)"
      for _ = 1, 5 do
        db:query("INSERT INTO moonpost_messages (route, body) VALUES ('order', '')" .. (", ('order', '')"):rep(499))
      end
      support.eventually(function()
        return db:value "SELECT count(*) FROM moonpost_messages WHERE status = 0" == 1
      end)
      assert.equal(2500, shop:depth "tap")
    end)

    it("publishes one key's rows in the order of `seq`, through several scanners", function()
      local shop, rows, wanted = open(ORDER .. table_with()), {}, {}
      shop.app:start("--roles", "scanner")
      shop.app:start("--roles", "scanner")
      -- More than a batch, so that the key's rows lie in two.
      for index = 1, 1100 do
        local ours = index % 100 == 0
        rows[index], wanted[#wanted + 1] =
          { "order", tostring(index), ours and "A" or tostring(index) }, ours and tostring(index) or nil
      end
      db:query(
        ("INSERT INTO moonpost_messages (route, body, %s) VALUES ?"):format(dialect == "mysql" and "`key`" or "key"),
        rows
      )
      shop:await_depth("tap", 1100)
      local seen = {}
      for _ = 1, 1100 do
        local message = shop.amqp:get(shop:queue "tap")
        seen[#seen + 1] = message.properties.headers["x-moonpost-key"] == "A" and message.body or nil
      end
      assert.same(wanted, seen)
    end)

    it("sets bad rows and refused ones aside with a reason, goes on, and replays them", function()
      local lost = 'lost = { exchange = "$APP.nowhere", retry = { "10ms", "10ms" } }'
      local shop = open(("routes = { order = { exchange = EXCHANGE }, %s },"):format(lost) .. table_with() .. STOCK)
      insert("unknown", "refund")
      insert("headers", "order", "[1]")
      insert("returned", "lost")
      insert "good"
      local worker = shop.app:start()
      await_rows { unknown = { 2, 0 }, headers = { 2, 0 }, returned = { 2, 3 }, good = { 1, 0 } }
      assert.matches("unknown route", db:value "SELECT error FROM moonpost_messages WHERE id = 'unknown'")
      local reasons = {}
      support.eventually(function()
        for _, failure in ipairs(shop:failed()) do
          reasons[failure.id] = failure.stage .. " " .. failure.error
        end
        assert.matches('^publish row 1 of moonpost_messages: unknown route "refund"', reasons.unknown)
        assert.matches("not a JSON object", reasons.headers)
        assert.matches("NO_ROUTE", reasons.returned)
      end)

      local to_exchange = "{ exchange = EXCHANGE }"
      shop:define(("routes = { order = X, lost = X, refund = X },"):gsub("X", to_exchange) .. table_with() .. STOCK)
      worker:signal "HUP"
      worker:await "reloaded"
      shop.app:ok("failed", "replay", "--all")
      shop:await_commits("stock", { "unknown", "headers", "returned", "good" })
      support.eventually(function()
        return #shop:failed "success" == 3
      end)
    end)

    it("needs no Redis, and loses no attempt to an outage of the broker or the database", function()
      local broker, database = support.proxy(support.servers.amqp_url()), support.proxy(db.url)
      local shop = open(ORDER .. table_with())
      local redis = support.proxy(support.servers.redis_url())
      redis:cut()
      local env = { MOONPOST_AMQP_URL = broker.url, MOONPOST_SQL_URL = database.url, MOONPOST_REDIS_URL = redis.url }
      local scanner = shop.app:spawn("run", "--roles", "scanner", { env = env })
      insert "before"
      await_rows { before = { 1, 0 } }

      broker:silence "up"
      insert "in flight"
      support.eventually(function()
        return broker:held "up" > 50
      end)
      broker:cut()
      scanner:await "link=publish"
      broker:restore()
      await_rows { before = { 1, 0 }, ["in flight"] = { 1, 0 } }

      database:cut()
      insert "meanwhile"
      scanner:await "message table moonpost_messages: "
      database:restore()
      await_rows { before = { 1, 0 }, ["in flight"] = { 1, 0 }, meanwhile = { 1, 0 } }
      assert.equal(0, scanner:stop())
    end)

    if dialect == "postgres" then
      it("is taken up by a reload, wakes its scanner with each row, and is pruned", function()
        local shop = open(ORDER .. STOCK)
        local worker = shop.app:start()
        shop:define(ORDER .. STOCK .. table_with 'poll = "1h", keep = "1s"')
        worker:signal "HUP"
        local ids = {}
        for id = 1, 3 do
          ids[id] = id
          insert(tostring(id))
          shop:await_commits("stock", ids)
        end
        await_rows {}
      end)
    end

    it("is named, with the way to make it, when it is missing", function()
      local shop = watched(ORDER .. table_with 'table = "Outgoing"', { MOONPOST_SQL_URL = db.url })
      local result = shop.app:run "run"
      assert.equal(1, result.status)
      assert.matches("message table Outgoing: .*moonpost schema", result.stderr)
      for _, statement in ipairs(shop.app:json("schema", "--json").statements) do
        db:query(statement)
      end
      assert.equal(0, db:value "SELECT count(*) FROM Outgoing")
    end)
  end)
end

describe("moonpost schema", function()
  local function run(...)
    local argv = { host.system.executable, "schema", ... }
    return support.run(argv, { cwd = support.folder(), env = { MOONPOST_SQL_URL = false } })
  end

  it("prints either database's definition without an app or a server", function()
    assert.matches('^CREATE TABLE IF NOT EXISTS "moonpost_messages".*pg_notify.*;\n$', run("postgres").stdout)
    assert.matches("^CREATE TABLE IF NOT EXISTS `shop`.`out`.*InnoDB", run("mysql", "--table", "shop.out").stdout)
  end)

  it("refuses to guess the database, and a name that is none", function()
    assert.same({ 2, 1 }, { run().status, run("mysql", "--table", "t; DROP TABLE t").status })
  end)
end)
