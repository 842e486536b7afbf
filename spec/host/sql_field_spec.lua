-- Databases as people run them: failovers, poolers, odd settings.

local Store = require "moonpost.roles.scanner.tables.store"
local client = require "moonpost.clients.sql"
local databases = require "spec.support.databases"
local host = require "moonpost.host"
local schema = require "moonpost.message.table_schema"
local sql = require "moonpost.api.sql"
local sql_user = require "spec.support.sql_user"
local support = require "spec.support"
local task = require "moonpost.async.task"

local function open_store(url)
  local store = Store.new(task.current().loop, client.target(host, url), "messages")
  support.cleanup(function()
    store:close()
  end)
  return store
end

local function make_table(db)
  for _, statement in ipairs(schema.statements(db.dialect, "messages")) do
    db:query(statement)
  end
end

local function failure(user, ...)
  local statement = table.pack(...)
  return user:fails(function()
    sql.query(table.unpack(statement, 1, statement.n))
  end)
end

local function query(user, ...)
  local statement = table.pack(...)
  return user:run(function()
    return sql.query(table.unpack(statement, 1, statement.n))
  end)
end

for _, dialect in ipairs(databases.DIALECTS) do
  describe("on " .. dialect, function()
    local db, user
    local SESSION = dialect == "postgres" and "SELECT pg_backend_pid() AS id" or "SELECT connection_id() AS id"

    before_each(function()
      db = databases.new(dialect)
      user = sql_user(db.url)
      db:query "CREATE TABLE t (id integer PRIMARY KEY, name varchar(20), n integer NOT NULL CHECK (n >= 0))"
    end)

    it("a refusal has a kind that is the same everywhere", function()
      db:query "CREATE TABLE child (id integer, FOREIGN KEY (id) REFERENCES t (id))"
      db:query "INSERT INTO t VALUES (1, 'a', 0)"
      for kind, statement in pairs {
        duplicate = "INSERT INTO t VALUES (1, 'a', 0)",
        foreign_key = "INSERT INTO child VALUES (2)",
        not_null = "INSERT INTO t VALUES (2, 'a', NULL)",
        check = "INSERT INTO t VALUES (2, 'a', -1)",
        missing_table = "SELECT * FROM nowhere",
        syntax = "SELEKT",
        other = "SELECT nothing FROM t",
      } do
        assert.equal(kind, failure(user, statement).kind)
      end
      assert.equal(dialect == "mysql" and 1062 or nil, failure(user, "INSERT INTO t VALUES (?, 'a', 0)", 1).errno)
    end)

    it("a list is spread after IN and VALUES, and nowhere else", function()
      query(user, "INSERT INTO t VALUES ?", { { 1, "a'), (9", 0 }, { 2, sql.null, 5 }, { 3, "c", 7 } })
      local function ids(condition, ...)
        local found = {}
        for index, row in ipairs(query(user, "SELECT id FROM t WHERE " .. condition .. " ORDER BY id", ...)) do
          found[index] = row.id
        end
        return found
      end
      assert.same({ 2 }, ids("n > ? AND id IN (?) AND n < ?", 0, { 1, 2, 3 }, 7))
      assert.same({ 1 }, ids("name in ?", { "a'), (9" }))
      assert.same({ 2, 3 }, ids("id IN ($2) AND n >= $1 AND id <> $1 OR n IN ($2)", 1, { 2, 7 }))
      assert.same({ 3 }, ids("(id, n) IN (?)", { { 3, 7 }, { 2, 7 } }))
      assert.same({ {}, { 1, 2, 3 } }, { ids("id IN (?)", {}), ids("name NOT IN (?)", {}) })
      assert.matches("value 1 is a table", failure(user, "SELECT * FROM t WHERE id = ?", { 1 }).message)
      assert.matches("names or holes", failure(user, "SELECT * FROM t WHERE id IN (?)", { id = 1 }).message)
      assert.matches("one length", failure(user, "INSERT INTO t VALUES ?", { { 4, "d", 0 }, { 5 } }).message)
      assert.matches("no rows", failure(user, "INSERT INTO t VALUES ?", {}).message)
      assert.equal("limit", failure(user, "SELECT 1 WHERE 1 IN (?)", { ("x"):rep(70000):byte(1, -1) }).code)
    end)

    it("LIMIT and OFFSET take a whole number that is a float", function()
      assert.same({}, query(user, "SELECT id FROM t LIMIT ? OFFSET ?", 4 / 2, 2 / 2))
    end)

    it("connections that lead to a read-only server are dropped, all at once", function()
      local demote = dialect == "postgres" and "SET default_transaction_read_only = on"
        or "SET SESSION TRANSACTION READ ONLY"
      for _, wait in ipairs {
        user:start(function()
          sql.execute(demote)
        end),
        user:start(function()
          sql.execute(demote)
        end),
      } do
        wait()
      end
      assert.equal(2, #user.pool.idle)
      assert.equal("read_only", failure(user, "INSERT INTO t VALUES (1, 'a', 0)").kind)
      query(user, "INSERT INTO t VALUES (1, 'a', 0)")
    end)

    it("a connection is replaced at its age limit", function()
      user = sql_user(db:with "max_age=1h")
      local first = query(user, SESSION)
      assert.same(first, query(user, SESSION))
      user.pool.idle[1].opened_at = host.now() - 3601
      assert.not_same(first, query(user, SESSION))
    end)

    it("of several hosts, the one that is there and can be written to is used", function()
      local read_only = dialect == "postgres" and "default_transaction_read_only = on" or "read-only = ON"
      local replica, gone = databases.server(dialect, { config = { read_only } }), support.proxy(db.url)
      gone:cut()
      local hosts = ("127.0.0.1:%d,127.0.0.1:%d"):format(gone.port, replica.port)
      assert.matches("read%-only", failure(sql_user(replica.url:gsub("127.0.0.1:%d+", hosts)), "SELECT 1").message)
      local url = db.server.url:gsub("127.0.0.1:%d+", hosts .. ",%0")
      local port = dialect == "postgres" and "SELECT inet_server_port() AS port" or "SELECT @@port AS port"
      assert.same({ { port = db.server.port } }, query(sql_user(url), port))
    end)
  end)
end

describe("PostgreSQL", function()
  it("is told what to write where it cannot tell a value's type", function()
    local user = sql_user(databases.new("postgres").url)
    for _, statement in ipairs { "SELECT ? IS NULL AS v", "SELECT concat('a', ?) AS v" } do
      assert.matches("write a cast, as in ?::text", failure(user, statement, "b").message, 1, true)
      assert.equal(1, #query(user, statement:gsub("?", "?::text"), "b"))
    end
  end)

  it("behind PgBouncer cancels a statement that times out, and runs transactions", function()
    local server = databases.shared "postgres"
    local db, name = databases.connect(server.url), support.name "pooled"
    db:query(("CREATE TABLE %s (n integer)"):format(name))
    local user = sql_user(databases.pooler(server) .. "?timeout=1s")
    local insert = ("INSERT INTO %s SELECT 1 FROM pg_sleep(100)"):format(name)
    support.eventually(function()
      return query(user, "SELECT 1")
    end)
    assert.equal("timeout", failure(user, insert).code)
    support.eventually(function()
      return db:value("SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query = ?", insert) == 0
    end, "the statement to be cancelled", 20)
    user.pool.target.timeout = 30
    user:run(function()
      sql.transaction(function(tx)
        tx.execute(("INSERT INTO %s VALUES (?)"):format(name), 2)
      end)
    end)
    assert.same({ { n = 2 } }, db:query("SELECT n FROM " .. name))
  end)
end)

describe("MySQL", function()
  it("is told what to write for sslmode=verify-ca", function()
    local _, err = pcall(client.target, host, "mysql://host/db?sslmode=verify-ca")
    assert.matches("write sslmode=verify%-full", err.message)
  end)

  it("takes the session's collation from the URL, as the error for a mix of them advises", function()
    local db = databases.new "mysql"
    db:query "CREATE TABLE t (name varchar(20) COLLATE utf8mb4_unicode_ci)"
    local compare = "SELECT name FROM t WHERE name = CAST(? AS CHAR)"
    assert.matches("add collation=NAME to the URL", failure(sql_user(db.url), compare, "a").message)
    assert.same({}, query(sql_user(db:with "collation=utf8mb4_unicode_ci"), compare, "a"))
  end)

  for form, definition in pairs {
    ["a new table"] = false,
    ["a table of 0.1"] = "CREATE TABLE messages (seq bigint AUTO_INCREMENT PRIMARY KEY, route text, body text, "
      .. "id text, headers text, due_at timestamp(6) NOT NULL DEFAULT current_timestamp(6), error text, "
      .. "status tinyint NOT NULL DEFAULT 0, attempts integer NOT NULL DEFAULT 0, INDEX due (status, due_at))",
  } do
    it("has rows fall due on time in " .. form .. ", whatever their writer's time zone", function()
      local db = databases.new "mysql"
      local _ = definition and db:query(definition) or make_table(db)
      local store = open_store(db.url)
      db:query "SET time_zone = '+08:00'"
      if not definition then
        db:query "INSERT INTO messages (route, body, due_at) VALUES ('r', '2040', '2040-01-01 08:00:00')"
        assert.near(2208988800 - host.time(), store:next_due(), 60)
      end
      db:query "INSERT INTO messages (route, body, due_at) VALUES ('r', 'soon', now() + INTERVAL 1 HOUR)"
      assert.near(3600, store:next_due(), 60)
      db:query "INSERT INTO messages (route, body) VALUES ('r', 'now')"
      local rows = store:claim(600, 100)
      assert.same({ 1, "now" }, { #rows, rows[1].body })
      assert.near(600, store:next_due(), 60)
    end)
  end

  it("has its rows claimed although it logs statements for its replicas", function()
    local config = { "log-bin = binlog", "server-id = 1", "binlog-format = STATEMENT" }
    local db = databases.new("mysql", databases.server("mysql", { config = config }))
    make_table(db)
    db:query "INSERT INTO messages (route, body, id) VALUES ('r', '', 'a')"
    local store = open_store(db.url)
    store:sent(store:claim(600, 100))
    assert.equal(1, db:value "SELECT status FROM messages")
  end)
end)
