local databases = require "spec.support.databases"
local guard = require "moonpost.app.guard"
local sql = require "moonpost.api.sql"
local sql_user = require "spec.support.sql_user"
local support = require "spec.support"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

for _, way in ipairs(databases.WAYS) do
  local postgres = way ~= "mysql"

  describe("moonpost.sql on " .. way, function()
    local db, user

    before_each(function()
      db = databases.new(way)
      user = sql_user(db.url)
      db:query "CREATE TABLE t (n integer PRIMARY KEY)"
    end)

    local function numbers()
      local found = {}
      for index, row in ipairs(db:query "SELECT n FROM t ORDER BY n") do
        found[index] = row.n
      end
      return found
    end

    it("keeps NULL, 64-bit integers, decimals, floats, bytes and 4-byte UTF-8", function()
      local columns = "k integer, i bigint, d decimal(40, 10), f double precision, s text, b "
      db:query(("CREATE TABLE v (%s%s)"):format(columns, postgres and "bytea" or "longblob"))
      local bytes = {}
      for byte = 0, 255 do
        bytes[#bytes + 1] = string.char(byte)
      end
      local rows = {
        { i = math.maxinteger, d = "123456789012345678901234567890.0123456789", f = 0.1 + 0.2, s = "月🌙", b = "" },
        { i = math.mininteger, f = -1.7976931348623157e308, s = "'); DROP TABLE v; -- \\ ?", b = table.concat(bytes) },
        { i = 9007199254740993, f = 2.0, s = "", b = table.concat(bytes):rep(12000) },
        { s = ("x"):rep(399), b = ("y"):rep(400) },
        {},
      }
      user:run(function()
        for k, row in ipairs(rows) do
          local b = row.b and sql.binary(row.b) or sql.null
          assert.equal(1, sql.execute("INSERT INTO v VALUES (?, ?, ?, ?, ?, ?)", k, row.i, row.d, row.f, row.s, b))
        end
        assert.same(rows, sql.query "SELECT i, d, f, s, b FROM v ORDER BY k")
        assert.same(rows, sql.query("SELECT i, d, f, s, b FROM v WHERE k > ? ORDER BY k", 0))
        assert.equal("float", math.type(sql.one("SELECT f FROM v WHERE k = $1", 3).f))
        sql.execute("UPDATE v SET d = ?", 199.99)
        assert.equal("199.9900000000", sql.one("SELECT d FROM v").d)
      end)
    end)

    it("gives booleans, dates and the database's own types", function()
      user:run(function()
        assert.equal(postgres and "postgres" or "mysql", sql.dialect())
        sql.execute(("CREATE TABLE v (yes boolean, at %s(3))"):format(postgres and "timestamp" or "datetime"))
        sql.execute("INSERT INTO v VALUES (?, ?)", true, "2030-01-02 03:04:05.678")
        assert.same(
          { yes = postgres or 1, at = "2030-01-02 03:04:05.678" },
          sql.one("SELECT * FROM v WHERE yes = ?", true)
        )
        if postgres then
          local row = sql.one([[SELECT ?::jsonb ? 'a' AS a, '{"a":1}'::jsonb ?? ? AS b]], '{"a":1}', "b")
          assert.same({ a = true, b = false }, row)
        else
          assert.same({ u = "18446744073709551615" }, sql.one("SELECT CAST(? AS unsigned) AS u", -1))
          sql.execute "CREATE PROCEDURE p(n integer) BEGIN SELECT n; SELECT 'more', 2; END"
          assert.same({ { { n = 4 } }, { { n = 5 } } }, { sql.query("CALL p(?)", 4), sql.query "CALL p(5)" })
          sql.execute "CREATE TABLE a (id integer AUTO_INCREMENT PRIMARY KEY, n integer) AUTO_INCREMENT = 7"
          assert.same({ 2, 7 }, { sql.execute("INSERT INTO a (n) VALUES (?), (?)", 1, 2) })
        end
      end)
    end)

    it("counts the rows that a statement matched, and gives nil for no row", function()
      user:run(function()
        assert.equal(3, sql.execute "INSERT INTO t VALUES (1), (2), (3)")
        assert.equal(2, sql.execute("UPDATE t SET n = n WHERE n > ?", 1))
        assert.is_nil(sql.one("SELECT n FROM t WHERE n = ?", 9))
        assert.same({}, sql.query "DELETE FROM t")
      end)
    end)

    it("raises the server's refusal with its SQLSTATE, and carries on", function()
      db:query "INSERT INTO t VALUES (1)"
      local outcome = user:try(function()
        sql.execute("INSERT INTO t VALUES (?)", 1)
      end)
      assert.same({ "refused", postgres and "23505" or "23000" }, { outcome.err.code, outcome.err.sqlstate })
      assert.matches("[Dd]uplicate", outcome.err.message)
      assert.is_nil(outcome.err.uncertain or outcome.scope.uncertain)
      user:run(function()
        assert.is_false(pcall(sql.query, "SELECT 1; DELETE FROM t"))
        assert.is_false(pcall(sql.query, "SELEC ?", 1))
        assert.same({ n = 1 }, sql.one "SELECT n FROM t")
      end)
    end)

    it("refuses a result past its limit, and carries on", function()
      user = sql_user(db:with "max_result=64KiB")
      local rows = {}
      for seq = 1, 20000 do
        rows[seq] = { seq }
      end
      db:query "CREATE TABLE many (seq integer)"
      db:query("INSERT INTO many VALUES ?", rows)
      -- Far more rows than could be read to their end.
      for _, statement in ipairs {
        { "SELECT a.seq FROM many a, many b" },
        { "SELECT a.seq FROM many a, many b WHERE a.seq > ?", 0 },
        { "SELECT repeat(?, 70000)", "x" },
      } do
        local err = user:fails(function()
          sql.query(table.unpack(statement))
        end)
        assert.matches("over 64 KiB.*max_result", err.message)
      end
      assert.same(
        {},
        user:run(function()
          return sql.query "SELECT n FROM t"
        end)
      )
    end)

    it("never lends out a connection with a transaction left open", function()
      local err = user:fails(function()
        sql.execute "BEGIN"
      end)
      assert.matches("use sql.transaction", err.message)
      user:run(function()
        sql.execute "INSERT INTO t VALUES (1)"
      end)
      assert.same({ 1 }, numbers())
    end)

    describe("a transaction", function()
      it("commits tx's statements and its task's plain ones together, and returns its results", function()
        user:run(function()
          local results = {
            sql.transaction(function(tx)
              tx.execute("INSERT INTO t VALUES (?)", 1)
              tx:execute("INSERT INTO t VALUES (?)", 2)
              sql.execute("INSERT INTO t VALUES (?)", 3)
              local other_task = user:start(function()
                return #sql.query "SELECT n FROM t"
              end)
              return #tx.query "SELECT n FROM t", other_task().value
            end),
          }
          assert.same({ 3, 0 }, results)
        end)
        assert.same({ 1, 2, 3 }, numbers())
      end)

      it("rolls back and raises when its function fails in any way", function()
        user = sql_user(db:with "pool=1")
        for expected, finish in pairs {
          raised = function()
            error "raised"
          end,
          returned = function()
            return nil, "returned"
          end,
          ["returned false"] = function()
            return false
          end,
          ["a statement in it failed"] = function()
            pcall(sql.execute, "INSERT INTO t VALUES (1)")
          end,
        } do
          local err = user:fails(function()
            sql.transaction(function()
              sql.execute "INSERT INTO t VALUES (1)"
              return finish()
            end)
          end)
          assert.matches(expected, tostring(err))
          assert.is_nil(user:run(function()
            return sql.one "SELECT n FROM t"
          end))
        end
      end)

      it("nests as a savepoint", function()
        local function insert(...)
          local values = { ... }
          return pcall(sql.transaction, function()
            for _, n in ipairs(values) do
              sql.execute("INSERT INTO t VALUES (?)", n)
            end
          end)
        end
        user:run(function()
          sql.transaction(function()
            assert.same({ true, false, true, false }, { insert(1), (insert(2, 1)), insert(3), (insert(4, 3)) })
          end)
        end)
        assert.same({ 1, 3 }, numbers())
      end)

      it("refuses its tx afterwards, and a statement that ends it", function()
        user:run(function()
          local tx = sql.transaction(function(tx)
            return tx
          end)
          assert.matches("has ended", select(2, pcall(tx.query, "SELECT 1")).message)
          local _, err = pcall(sql.transaction, function()
            sql.execute "COMMIT"
          end)
          assert.matches("ended the transaction", err.message)
        end)
      end)

      it("is rolled back, and frees its connection, when its handler is abandoned", function()
        user = sql_user(db:with "pool=1")
        local outcome = user:try(function()
          sql.transaction(function()
            sql.execute "INSERT INTO t VALUES (1)"
            local scope = guard.scope()
            user.loop:after(0, function()
              guard.stop(scope, "stopped")
            end)
            task.sleep(60)
          end)
        end)
        assert.same({ "stopped" }, { outcome.err, outcome.scope.uncertain })
        user:run(function()
          sql.execute "INSERT INTO t VALUES (1)"
        end)
      end)
    end)

    it("shares a bounded pool among many tasks", function()
      user = sql_user(db:with "pool=3")
      local connections, waits = {}, {}
      for n = 1, 40 do
        waits[n] = user:start(function()
          return sql.one(postgres and "SELECT pg_backend_pid() AS id" or "SELECT connection_id() AS id").id
        end)
      end
      for _, wait in ipairs(waits) do
        connections[assert(wait().value)] = true
      end
      -- A pooler may serve our three connections with fewer of its own.
      local count = #text.keys(connections)
      assert.is_true(count == 3 or (way == "pgbouncer" and count < 3), count .. " connections")
    end)

    it("says so when the pool stays busy, and loses no place to a waiter that gave up", function()
      user = sql_user(db:with "pool=1")
      local function select_one()
        return sql.one("SELECT 1 AS n").n
      end
      user:run(function()
        sql.transaction(function()
          assert.matches("timed out", user:start(select_one, 0.01)().err.message)
          user.pool.target.timeout = 0.02
          assert.matches("all 1 connections stayed busy", user:start(select_one)().err.message)
          user.pool.target.timeout = 30
        end)
      end)
      assert.equal(1, user:run(select_one))
    end)

    it("stops a statement on the server when its time is up, or its handler is abandoned", function()
      local mark = support.name "slow"
      local slow = postgres and "SELECT pg_sleep(?) AS " or "SELECT benchmark(? * 1000000000, sha2('x', 256)) AS "
      local function running()
        local list = postgres and "pg_stat_activity WHERE state = 'active' AND query"
          or "information_schema.processlist WHERE id <> connection_id() AND info"
        return db:value("SELECT count(*) FROM " .. list .. " LIKE ?", "%" .. mark)
      end
      local scope
      local function run_slow()
        scope = guard.scope()
        sql.query(slow .. mark, 100)
      end

      local wait = user:start(run_slow)
      support.eventually(function()
        return running() == 1
      end)
      guard.stop(scope, "stopped")
      assert.is_true(wait().scope.uncertain)
      support.eventually(function()
        return running() == 0
      end)

      user:run(function()
        sql.query "SELECT 1"
        user.pool.target.timeout = 0.2
      end)
      local err = user:fails(run_slow)
      assert.same({ "timeout", true }, { err.code, err.uncertain })
      support.eventually(function()
        return running() == 0
      end)
    end)
  end)
end
