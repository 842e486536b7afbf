-- The message table against check delivery: orders a second and the sender's latency, with durable commits.

local databases = require "spec.support.databases"
local host = require "moonpost.host"
local support = require "spec.support"

local SENDERS = 32

-- The check's own falling due, an hour later, is not in the figures.
local APP = [[
local moonpost = require "moonpost"
local style = %q
return {
  name = "$APP",
  routes = {
    job = style ~= "check" and { exchange = "$APP" }
      or { exchange = "$APP", delivery = "check", check_after = { "1h" }, resend = function() end },
  },
  tables = { orders = style == "table" and { poll = "50ms" } or nil },
  consumers = { work = { exchange = "$APP", bind = "job", handler = function() moonpost.state.handle() end } },
}
]]

local function contestant(bench, server, dialect, name, style, preparation)
  local function run()
    local db = databases.new(dialect, server)
    local app = bench:app(APP:format(style), { MOONPOST_SQL_URL = db:with("pool=" .. SENDERS) })
    db:query "CREATE TABLE orders (id bigint PRIMARY KEY, pad text)"
    app:ok("schema", "--apply")
    if preparation then
      db:query(preparation)
    end
    local script, roles = host.files.absolute "spec/bench/app/orders.lua", "producer,consumer,checker,scanner"
    local result = bench:measure(app:command("exec", "--roles", roles, script, style, bench.count, SENDERS))
    assert(#result.latencies == bench.count and db:value "SELECT count(*) FROM orders" >= bench.count)
    if style == "check" then
      support.amqp(bench.rabbitmq.url):call("queue.delete", { queue = app.name .. ".checks.wait.1h" })
    end
    return {
      placed = bench.count / result.sending,
      handled = bench.count / result.handling,
      median = 1000 * bench.median(result.latencies),
      p99 = 1000 * bench.percentile(result.latencies, 0.99),
    }
  end
  return { name = name, run = run }
end

local function run(bench)
  for _, dialect in ipairs(databases.DIALECTS) do
    local server = databases.server(dialect, { durable = true })
    local contestants = {
      contestant(bench, server, dialect, "Message table", "table"),
      contestant(bench, server, dialect, "Check delivery", "check"),
      contestant(bench, server, dialect, "The order alone, no message", "alone"),
    }
    if dialect == "postgres" then
      local untrigger = "DROP TRIGGER moonpost_wake ON moonpost_messages"
      table.insert(contestants, 2, contestant(bench, server, dialect, "Message table, no trigger", "table", untrigger))
    end
    local medians = bench:interleave(contestants)
    local rows = { { server.name, "Placed/s", "Against the table", "Handled/s", "Median ms", "99th percentile ms" } }
    for index, each in ipairs(contestants) do
      local figures = medians[each.name]
      rows[index + 1] = {
        each.name,
        ("%.0f"):format(figures.placed),
        ("%.2f×"):format(figures.placed / medians["Message table"].placed),
        ("%.0f"):format(figures.handled),
        ("%.2f"):format(figures.median),
        ("%.2f"):format(figures.p99),
      }
    end
    bench:table(rows)
    server:stop()
  end
end

return { summary = "Orders from 32 tasks, by message table and by check delivery", count = 20000, run = run }
