-- Order and limits for each key, and batches. `--part` picks among the tables.

local callgrind = require "spec.bench.callgrind"
local databases = require "spec.support.databases"
local host = require "moonpost.host"
local support = require "spec.support"

local KEYS, ROLES = 1000, "producer,consumer,scanner,failed"
local BY_DATA = "key = function(msg) return msg.data.k end, "

-- `consumer` is the text of its keys.
local function open(bench, consumer, env)
  local files = { ["settings.lua"] = ('local moonpost = require "moonpost"; return { %s }'):format(consumer) }
  for name in ("app.lua flow.lua park.lua quiet.lua"):gmatch "%S+" do
    files[name] = support.read("spec/bench/app/keys/" .. name)
  end
  local app = bench:app(files, env)
  app:ok "declare"
  support.cleanup(function()
    support.amqp(bench.rabbitmq.url):call("queue.delete", { queue = app.name .. ".work" })
  end)
  return app
end

local function exec(bench, app, ...)
  return bench:measure(app:command("exec", "--roles", ROLES, ...))
end

-- Fills the queue, and then returns how many messages a second these workers commit.
local function drain(bench, app, count, workers)
  local redis = support.redis(bench.redis.url)
  local function done()
    return tonumber(redis("HGET", ("{%s:0}:totals"):format(app.name), "done:work") or 0)
  end
  bench:measure(app:command("exec", "flow.lua", count, KEYS, 0, "plain"))
  app:ok("pause", "work")
  for _ = 1, workers do
    app:start()
  end
  app:ok("resume", "work")
  support.eventually(function()
    return done() > 0
  end, "the work to begin")
  local first, started = done(), host.now()
  support.eventually(function()
    return done() >= count
  end, "the work to end", 600)
  return { rate = (count - first) / (host.now() - started) }
end

local RATE = { "Messages/s", "rate", "%.0f" }
local CLIENT, REDIS = { "Client µs", "client", "%.1f" }, { "Redis µs", "redis", "%.1f" }
local BROKER = { "Broker µs", "broker", "%.1f" }

local function figures(count, result, cost)
  local each = { rate = count / result.seconds }
  for _, name in ipairs { "client", "redis", "broker" } do
    each[name] = 1e6 * cost[name] / count
  end
  return each
end

local parts = {}

function parts.order(bench)
  local count = bench.count // 5
  local results = bench:compare("In order, 1,000 keys", { RATE, CLIENT, REDIS, BROKER }, {
    { "Moonpost, sent with keys", consumer = "ordered = true, concurrency = 1000" },
    { "Moonpost, keys from the data", consumer = BY_DATA .. "ordered = true, concurrency = 1000", "plain" },
    { "GroupMQ, concurrency 100", concurrency = 100 },
    { "GroupMQ, concurrency 1,000", concurrency = 1000 },
  }, function(case)
    if case.concurrency then
      return figures(count, bench:node("groupmq.js", bench.redis.port, "bench", count, KEYS, case.concurrency))
    end
    local app = open(bench, case.consumer)
    local result, cost = exec(bench, app, "flow.lua", count, KEYS, count, table.unpack(case, 2))
    assert(result.disordered == 0 and app:json("status", "--json").consumers[1].done == count, "not all ran in order")
    return figures(count, result, cost)
  end)
  local peer, goal = math.max(results[3].rate, results[4].rate), { at_least = 1.2, aim = 2 }
  bench:target("`ordered` against GroupMQ, sent with keys", "%.2f×", results[1].rate / peer, goal)
  bench:target("`ordered` against GroupMQ, keys from the data", "%.2f×", results[2].rate / peer, goal)
end

function parts.workers(bench)
  local consumer = BY_DATA .. 'ordered = true, concurrency = 8, handler = function() moonpost.sleep "10ms" end'
  local cases = { { "1", workers = 1 }, { "4", workers = 4 } }
  local results = bench:compare("Workers, 8 handlers of 10 ms each", { RATE }, cases, function(case)
    return drain(bench, open(bench, consumer), bench.count // 25 * case.workers, case.workers)
  end)
  bench:target("Four workers against one", "%.2f×", results[2].rate / results[1].rate, { at_least = 3, aim = 3.8 })
end

function parts.fairness(bench)
  local columns = { { "Median ms", "median", "%.1f" }, { "99th percentile ms", "p99", "%.1f" } }
  columns[3] = { "The other's, handled meanwhile", "others", "%.0f" }
  local cases = { { "Idle", parked = 0 }, { ("Beside %d of another"):format(bench.count), parked = bench.count } }
  local results = bench:compare("A quiet key", columns, cases, function(case)
    local app = open(bench, "key = function(msg) return msg.data.k end, per_key = { concurrency = 2 }")
    app:ok("exec", "park.lua", case.parked, 1, { timeout = 600 })
    local result = exec(bench, app, "quiet.lua", math.max(10, bench.count // 200))
    assert(result.others < math.max(1, case.parked), "the backlog ended before the measurement")
    local median, p99 = bench.median(result.latencies), bench.percentile(result.latencies, 0.99)
    return { median = 1000 * median, p99 = 1000 * p99, others = result.others }
  end)
  local ratio = results[2].p99 / results[1].p99
  bench:target("A quiet key's 99th percentile against idle", "%.2f×", ratio, { at_most = 3, aim = 1.5 })
end

-- Messages are sent, parked and handled on top of the backlog, so it keeps its size.
function parts.growth(bench)
  local count, cases = bench.count // 2, {}
  for _, one_each in ipairs { true, false } do
    for _, size in ipairs { bench.count, 10 * bench.count } do
      local keys = one_each and size or KEYS
      cases[#cases + 1] = { ("%d under %d keys"):format(size, keys), size = size, keys = keys }
    end
  end
  local results = bench:compare("Parked", { RATE, CLIENT, REDIS }, cases, function(case)
    local redis = support.redis(bench.redis.url)
    local app = open(bench, BY_DATA .. "ordered = true, concurrency = 1000, max_parked = { count = 100000000 }")
    -- A rewrite of the append-only file would fall on some runs and not on others.
    redis("CONFIG", "SET", "auto-aof-rewrite-percentage", "0")
    app:ok("exec", "park.lua", case.size, case.keys, { timeout = 600 })
    local result, cost = exec(bench, app, "flow.lua", count, KEYS, count, "plain")
    return figures(app:json("status", "--json").consumers[1].done, result, cost)
  end)
  for index, name in ipairs { "keys", "parked messages" } do
    local small, large = results[2 * index - 1], results[2 * index]
    local ratio = (large.client + large.redis) / (small.client + small.redis)
    bench:target("CPU at ten times the " .. name, "%.2f×", ratio, { at_most = 1.2 })
  end
end

local ONE_BY_ONE = [[handler = function(msg)
  moonpost.sql.execute("INSERT INTO orders (id, pad) VALUES (?, ?)", msg.data.n, msg.data.pad)
end]]
local IN_LISTS = [[batch = { size = 500, wait = "100ms" }, concurrency = 4, handler = function(msgs)
  local rows = {}
  for index, msg in ipairs(msgs) do
    rows[index] = { msg.data.n, msg.data.pad }
  end
  moonpost.sql.execute("INSERT INTO orders (id, pad) VALUES ?", rows)
end]]

function parts.batch(bench)
  local server = databases.server("postgres", { durable = true })
  local results = bench:compare("Rows into " .. server.name, { RATE }, {
    { "One by one", consumer = ONE_BY_ONE, count = bench.count // 5 },
    { "`batch` of 500", consumer = IN_LISTS, count = bench.count },
  }, function(case)
    local db = databases.new("postgres", server)
    db:query "CREATE TABLE orders (id bigint PRIMARY KEY, pad text)"
    local result = drain(bench, open(bench, case.consumer, { MOONPOST_SQL_URL = db.url }), case.count, 1)
    assert(db:value "SELECT count(*) FROM orders" == case.count, "rows are missing")
    return result
  end)
  bench:target("`batch` against one by one", "%.2f×", results[2].rate / results[1].rate, { at_least = 5 })
end

-- Two commits of the history, so that nothing else that has changed since is counted.
function parts.instructions(bench)
  local cases = { { "Before keys", folder = "before-keys" }, { "With keys", folder = "with-keys" } }
  local smaller, columns = setmetatable({ count = bench.count // 10 }, { __index = bench }), {}
  columns[1] = { "Instructions a message", "each", "%.0f" }
  local results = bench:compare("A consumer without keys", columns, cases, function(case)
    local folder = host.files.absolute "build" .. "/" .. case.folder
    assert(host.files.kind(folder), "this needs the project's history: use a full clone")
    return { each = callgrind(smaller, { release = true, folder = folder }, ("callgrind-%s.out"):format(case.folder)) }
  end)
  bench:target("Its instructions against before", "%.3f×", results[2].each / results[1].each, { at_most = 1.03 })
end

return {
  summary = "Ordered keys against GroupMQ, over workers and beside backlogs; and batches into PostgreSQL",
  count = 100000,
  parts = { "order", "workers", "fairness", "growth", "batch", "instructions" },
  run = function(bench)
    for _, name in ipairs(bench.parts) do
      parts[name](bench)
    end
  end,
}
