-- How fast one scanner empties a message table, with and without a million sent rows in it.

local databases = require "spec.support.databases"
local host = require "moonpost.host"
local support = require "spec.support"
local task = require "moonpost.async.task"

local SENT_ROWS, DEADLINE_SECONDS = 1000000, 600
local FRESH, FULL = "No sent rows", "1,000,000 sent rows"

local APP = [[
return {
  name = "$APP",
  routes = { job = { exchange = "$APP" } },
  tables = { orders = {} },
  consumers = { work = { exchange = "$APP", bind = "job", handler = function() end } },
}
]]

local function fill(db, count, status)
  local series = db.dialect == "postgres" and "generate_series(1, %d)" or "seq_1_to_%d"
  local body = ('{"pad":"%s"}'):format(("x"):rep(246))
  local statement = "INSERT INTO moonpost_messages (route, body, status) SELECT 'job', ?, %d FROM " .. series
  db.pool.target.timeout = DEADLINE_SECONDS
  db:query(statement:format(status, count), body)
end

-- The time includes the worker's start.
local function drain(bench, db, sent_rows)
  local app = bench:app(APP, { MOONPOST_SQL_URL = db.url })
  app:ok("schema", "--apply")
  app:ok "declare"
  if db:value "SELECT count(*) FROM moonpost_messages" < sent_rows then
    fill(db, sent_rows, 1)
  end
  fill(db, bench.count, 0)
  local start, scanner = host.now(), app:spawn("run", "--roles", "scanner")
  while db:value "SELECT seq FROM moonpost_messages WHERE status = 0 ORDER BY due_at LIMIT 1" do
    assert(not scanner:status() and host.now() < start + DEADLINE_SECONDS, "the scanner did not finish")
    task.sleep(0.05)
  end
  local seconds = host.now() - start
  local queued = support.amqp(bench.rabbitmq.url):call("queue.delete", { queue = app.name .. ".work" }).message_count
  assert(queued == bench.count, ("%d rows made %d messages"):format(bench.count, queued))
  return { rate = bench.count / seconds }
end

local function run(bench)
  local rows = { { "Rows a second", FRESH, FULL } }
  for _, dialect in ipairs(databases.DIALECTS) do
    local server = databases.server(dialect, { durable = true })
    local full = databases.new(dialect, server)
    local medians = bench:interleave {
      {
        name = FRESH,
        run = function()
          return drain(bench, databases.new(dialect, server), 0)
        end,
      },
      {
        name = FULL,
        run = function()
          return drain(bench, full, SENT_ROWS)
        end,
      },
    }
    local fresh_rate, full_rate = medians[FRESH].rate, medians[FULL].rate
    rows[#rows + 1] = { server.name, ("%.0f"):format(fresh_rate), ("%.0f"):format(full_rate) }
    bench:target(server.name .. ", rows a second", "%.0f", math.min(fresh_rate, full_rate), { at_least = 5000 })
    bench:target(server.name .. ", with sent rows against without", "%.2f×", full_rate / fresh_rate, { at_least = 1 })
    server:stop()
  end
  bench:table(rows)
end

return { summary = "One scanner empties a message table into a quorum queue", count = 100000, run = run }
