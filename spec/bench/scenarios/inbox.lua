-- What `msg:transaction` costs over a plain `sql.transaction` with the same statement, and whether that grows with the inbox.

local databases = require "spec.support.databases"
local support = require "spec.support"

local ACCOUNTS, DEADLINE_SECONDS = 1000, 1200
local PLAIN, ONCE, FULL, RESULT = "sql.transaction", "msg:transaction", "ten times the rows", "with a result"

local function fill(db, app_name, rows)
  local identity = db.dialect == "postgres" and "md5(a.id || ' ' || b.id || ' %d')"
    or "sha2(concat(a.id, ' ', b.id, ' %d'), 256)"
  local statement = "INSERT INTO moonpost_inbox (identity, app, consumer, name, run) "
    .. ("SELECT left(%s, 28), '%s', 'work', 'old', 0 FROM accounts a, accounts b LIMIT %%d"):format(identity, app_name)
  for done = 0, rows - 1, ACCOUNTS * ACCOUNTS do
    db:query(statement:format(done, math.min(rows - done, ACCOUNTS * ACCOUNTS)))
  end
end

-- The messages are queued first, so the time is that of the consumer alone.
local function measure(bench, server, way, rows)
  local db, accounts = databases.new(server.url:match "^%l+", server), {}
  db.pool.target.timeout = DEADLINE_SECONDS
  for id = 1, ACCOUNTS do
    accounts[id] = { id, 0 }
  end
  db:query "CREATE TABLE accounts (id integer PRIMARY KEY, n integer NOT NULL)"
  db:query("INSERT INTO accounts VALUES ?", accounts)
  local files = {}
  for _, name in ipairs { "app.lua", "inbox.lua" } do
    files[name] = support.read("spec/bench/app/" .. name)
  end
  local app = bench:app(files, { MOONPOST_SQL_URL = db.url })
  app:ok("schema", "--inbox", "--apply")
  fill(db, app.name, rows)
  if db.dialect == "postgres" then
    db:query "VACUUM ANALYZE moonpost_inbox"
    db:query "CHECKPOINT"
  end
  bench:measure(app:command("exec", "inbox.lua", "send", bench.count, ACCOUNTS))
  local result = bench:measure(app:command("exec", "--roles", "consumer", "inbox.lua", way, bench.count))
  local total = tonumber(db:value "SELECT sum(n) FROM accounts")
  assert(total == bench.count, ("%d messages added %d"):format(bench.count, total))
  db:query "DROP TABLE moonpost_inbox"
  return { rate = bench.count / result.seconds }
end

local function run(bench)
  local some = 5 * bench.count
  local rows = { { ("Messages a second; %d inbox rows"):format(some), PLAIN, ONCE, FULL, RESULT } }
  for _, dialect in ipairs(databases.DIALECTS) do
    local server = databases.server(dialect, { durable = true })
    local function contestant(name, way, inbox_rows)
      return {
        name = name,
        run = function()
          return measure(bench, server, way, inbox_rows)
        end,
      }
    end
    local medians = bench:interleave {
      contestant(PLAIN, "plain", 0),
      contestant(ONCE, "once", some),
      contestant(FULL, "once", 10 * some),
      contestant(RESULT, "result", some),
    }
    local row = { server.name }
    for index, name in ipairs { PLAIN, ONCE, FULL, RESULT } do
      row[index + 1] = ("%.0f"):format(medians[name].rate)
    end
    rows[#rows + 1] = row
    local share, growth = medians[ONCE].rate / medians[PLAIN].rate, medians[ONCE].rate / medians[FULL].rate
    bench:target(server.name .. ", msg:transaction against plain", "%.2f×", share, { at_least = 0.6, aim = 0.75 })
    bench:target(server.name .. ", its cost with ten times the rows", "%.2f×", growth, { at_most = 1.2 })
    server:stop()
  end
  bench:table(rows)
end

return { summary = "msg:transaction against a plain transaction, and with a larger inbox", count = 20000, run = run }
