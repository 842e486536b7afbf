local Store = require "moonpost.roles.scanner.tables.store"
local Transaction = require "moonpost.clients.sql.transaction"
local client = require "moonpost.clients.sql"
local databases = require "spec.support.databases"
local host = require "moonpost.host"
local schema = require "moonpost.message.table_schema"
local support = require "spec.support"
local task = require "moonpost.async.task"

local function ids(rows)
  local found = {}
  for index, row in ipairs(rows) do
    found[index] = row.id
  end
  return found
end

for _, way in ipairs(databases.WAYS) do
  local dialect = way == "mysql" and "mysql" or "postgres"

  describe("a message table on " .. way, function()
    local db, store

    local function open()
      local opened = Store.new(task.current().loop, client.target(host, db.url), "messages")
      support.cleanup(function()
        opened:close()
      end)
      return opened
    end

    local function insert(id, body)
      db:query("INSERT INTO messages (route, id, body) VALUES ('r', ?, ?)", id, body or "{}")
    end

    before_each(function()
      db = databases.new(way)
      for _ = 1, 2 do
        for _, statement in ipairs(schema.statements(dialect, "messages")) do
          db:query(statement)
        end
      end
      store = open()
    end)

    it("gives each row an id, and a claim hides it until it lapses", function()
      assert.is_nil(store:next_due())
      db:query "INSERT INTO messages (route, body) VALUES ('r', '月🌙'), ('r', '')"
      assert.is_true(store:next_due() <= 0)
      local rows = store:claim(3600, 100)
      assert.same({ 36, "月🌙", "" }, { #rows[1].id, rows[1].body, rows[2].body })
      assert.not_equal(rows[1].id, rows[2].id)
      assert.same({}, store:claim(3600, 100))
      assert.near(3600, store:next_due(), 60)
      store:postpone(rows, 0)
      assert.same(rows, store:claim(3600, 100))
    end)

    it("is claimed by five scanners without a row going twice", function()
      db:query("INSERT INTO messages (route, body) VALUES ('r', '')" .. (", ('r', '')"):rep(2499))
      local seen, count, finished = {}, 0, 0
      for _ = 1, 5 do
        task.current().loop:spawn(function(own)
          pcall(function()
            while own:next_due() <= 0 do
              for _, row in ipairs(own:claim(3600, 100)) do
                count, seen[row.seq] = count + 1, true
              end
            end
          end)
          finished = finished + 1
        end, open())
      end
      support.eventually(function()
        return finished == 5
      end)
      assert.same({ 2500, 2500 }, { count, #seen })
    end)

    it("neither waits for an open transaction nor skips its row afterwards", function()
      local late <close> = Transaction.new(db.pool)
      late:begin()
      late:run(db.pool:statement "INSERT INTO messages (route, id, body) VALUES ('r', 'late', '')")
      insert "early"
      local rows = store:claim(3600, 100)
      assert.same({ "early" }, ids(rows))
      store:sent(rows)
      store:prune(0)
      late:commit()
      assert.same({ "late" }, ids(store:claim(3600, 100)))
    end)

    it("works without the column `key`, and once that is added gives keyed rows in order, unclaimed", function()
      local key = dialect == "mysql" and "`key`" or "key"
      db:query("ALTER TABLE messages DROP COLUMN " .. key)
      insert "old"
      assert.same({ "old" }, ids(store:claim(3600, 100)))
      db:query(("ALTER TABLE messages ADD COLUMN %s varchar(255)"):format(key))
      local statement = "INSERT INTO messages (route, body, id, %s, due_at) VALUES ('r', '', ?, ?, now() %s)"
      db:query(statement:format(key, "+ INTERVAL '1' HOUR"), "delayed", "A")
      db:query(statement:format(key, ""), "first", "A")
      db:query(statement:format(key, "- INTERVAL '1' HOUR"), "second", "A")
      insert "plain"
      assert.same({ "plain" }, ids(store:claim(3600, 100)))
      local rows = store:first_keyed(100)
      assert.same({ { "first", "second" }, "A", true }, { ids(rows), rows[1].key, store:any_keyed() })
      assert.same(rows, store:first_keyed(100))
      store:sent(rows)
      assert.same({ {}, false }, { store:first_keyed(100), store:any_keyed() })
    end)

    it("bounds a claim in bytes, and leaves out a body that is over the limit", function()
      insert("huge", ("x"):rep(4 << 20))
      for _, id in ipairs { "a", "b", "c" } do
        insert(id, ("x"):rep(3 << 20))
      end
      local rows = store:claim(3600, 3 << 20)
      assert.same({ "huge", "a", "b" }, ids(rows))
      assert.is_nil(rows[1].body)
    end)

    it("never takes a sent row back, and prunes only sent rows that are old enough", function()
      for _, id in ipairs { "sent", "failed", "waiting" } do
        insert(id)
      end
      local rows = store:claim(3600, 100)
      store:sent { rows[1] }
      store:failed({ rows[1], rows[2] }, 4, "why")
      store:retry(rows, -10, 1, "later")
      store:prune(3600)
      local all = "SELECT id, status, attempts, error FROM messages ORDER BY seq"
      local failed = { id = "failed", status = 2, attempts = 4, error = "why" }
      local waiting = { id = "waiting", status = 0, attempts = 1, error = "later" }
      assert.same({ { id = "sent", status = 1, attempts = 0 }, failed, waiting }, db:query(all))
      store:prune(0)
      assert.same({ failed, waiting }, db:query(all))
    end)
  end)
end
