-- Workflows: what it costs to wait, to wake and to gather. `--part` picks among the tables.

local support = require "spec.support"
local task = require "moonpost.async.task"

local ROLES, REST_SECONDS = "producer,consumer,scanner,failed", 10

local function open(bench)
  local files, redis = {}, support.redis(bench.redis.url)
  for name in ("app.lua flow.lua paced.lua copy.lua"):gmatch "%S+" do
    files[name] = support.read("spec/bench/app/workflows/" .. name)
  end
  -- A rewrite of the append-only file would fall on some runs and not on others.
  redis("CONFIG", "SET", "auto-aof-rewrite-percentage", "0")
  local app = bench:app(files)
  app:ok "declare"
  support.cleanup(function()
    local broker = support.amqp(bench.rabbitmq.url)
    for name in ("plain order order.events fan item failed"):gmatch "%S+" do
      broker:call("queue.delete", { queue = app.name .. "." .. name })
    end
  end)
  return app, redis
end

local function exec(bench, app, ...)
  return bench:measure(app:command("exec", "--roles", ROLES, ...))
end

local function fill(app, count)
  app:ok("exec", "--roles", ROLES, "copy.lua", count, { timeout = 600 })
end

local CLIENT, REDIS = { "Client µs", "client", "%.1f" }, { "Redis µs", "redis", "%.1f" }

local function figures(count, result, cost)
  return { rate = count / result.seconds, client = 1e6 * cost.client / count, redis = 1e6 * cost.redis / count }
end

local function cost_ratio(results)
  return (results[2].client + results[2].redis) / (results[1].client + results[1].redis)
end

local parts = {}

-- With none, one workflow has come and gone, so that the worker looks for due ones all the same.
function parts.rest(bench)
  local columns = { { "Resident MB", "resident", "%.1f" }, { "CPU, % of a core", "share", "%.3f" } }
  local cases = { { "None" }, { tostring(10 * bench.count), size = 10 * bench.count } }
  local results = bench:compare("Waiting", columns, cases, function(case)
    local app = open(bench)
    exec(bench, app, "flow.lua", 1, "order", "paid")
    if case.size then
      fill(app, case.size)
    end
    local proc = "/proc/" .. app:start().pid
    -- Unlike /proc/PID/stat, this counts nanoseconds.
    local function cpu()
      return tonumber(support.read(proc .. "/schedstat"):match "%d+") / 1e9
    end
    task.sleep(1)
    local before = cpu()
    task.sleep(REST_SECONDS)
    local resident = tonumber(support.read(proc .. "/status"):match "VmRSS:%s*(%d+)") * 1024
    return { share = 100 * (cpu() - before) / REST_SECONDS, resident = resident / 1e6 }
  end)
  bench:target("A worker's memory against none", "%.2f×", results[2].resident / results[1].resident, { at_most = 1.1 })
  bench:target("Its idle CPU against none", "%.2f×", results[2].share / results[1].share, { at_most = 1.1 })
end

-- Redis's tables grow by doubling, so an eighth of the other parts' largest size leaves them as full as that does.
function parts.memory(bench)
  local count = 10 * bench.count // 8
  local columns = { { "Bytes each", "all", "%.0f" }, { "Beside its body", "own", "%.0f" } }
  local results = bench:compare("In Redis", columns, { { ("%d that wait for an event"):format(count) } }, function()
    local app, redis = open(bench)
    local function used()
      local info = redis("INFO", "memory")
      return info:match "used_memory:(%d+)" - info:match "mem_clients_normal:(%d+)" - info:match "mem_aof_buffer:(%d+)"
    end
    -- A command's first use allocates its statistics.
    redis("CONFIG", "SET", "latency-tracking", "no")
    exec(bench, app, "flow.lua", 1, "plain")
    local before = used()
    local body = exec(bench, app, "flow.lua", count, "order").body
    assert(redis("ZCARD", ("{%s:0}:waiters:order"):format(app.name)) == count, "not all have asked for their event")
    local each = (used() - before) / count
    return { all = each, own = each - body }
  end)
  bench:target("Redis's memory for one that waits", "%.0f bytes", results[1].own, { at_most = 600 })
end

function parts.wake(bench)
  local count, cases = bench.count // 5, {}
  for index, size in ipairs { bench.count, 10 * bench.count } do
    cases[index] = { tostring(size), size = size }
  end
  local columns = { { "Wakes/s", "rate", "%.0f" }, CLIENT, REDIS }
  local results = bench:compare("Others that wait", columns, cases, function(case)
    local app = open(bench)
    fill(app, case.size)
    exec(bench, app, "flow.lua", count, "order")
    return figures(count, exec(bench, app, "flow.lua", count, "paid"))
  end)
  bench:target("A wake's CPU beside ten times as many", "%.2f×", cost_ratio(results), { at_most = 1.2 })
end

function parts.resume(bench)
  local columns = { { "Median ms", "median", "%.2f" }, { "99th percentile ms", "p99", "%.2f" } }
  local cases = { { "A plain message", route = "plain" }, { "An event", route = "paid" } }
  local results = bench:compare("From send to handler", columns, cases, function(case)
    local times = exec(bench, open(bench), "paced.lua", math.max(10, bench.count // 250), case.route).latencies
    return { median = 1000 * bench.median(times), p99 = 1000 * bench.percentile(times, 0.99) }
  end)
  bench:target("An event's median against plain", "%.2f×", results[2].median / results[1].median, { at_most = 3 })
end

function parts.rate(bench)
  local results = bench:compare("Sent and finished", { { "A second", "rate", "%.0f" }, CLIENT, REDIS }, {
    { "Plain messages", count = bench.count // 2, "plain" },
    { "Workflows of two steps and a wait", count = bench.count // 5, "order", "paid" },
  }, function(case)
    return figures(case.count, exec(bench, open(bench), "flow.lua", case.count, table.unpack(case, 2)))
  end)
  bench:target("Workflows against plain messages", "%.2f×", results[2].rate / results[1].rate, { at_least = 0.2 })
end

function parts.gather(bench)
  local cases = {}
  for index, size in ipairs { bench.count // 10, bench.count } do
    cases[index] = { tostring(size), size = size }
  end
  local columns = { { "Items/s", "rate", "%.0f" }, CLIENT, REDIS, { "Redis's slowest call, ms", "stall", "%.1f" } }
  local results = bench:compare("Items of a gather", columns, cases, function(case)
    local app, redis = open(bench)
    redis("CONFIG", "SET", "slowlog-log-slower-than", "1000", "slowlog-max-len", "100000")
    local found = figures(case.size, exec(bench, app, "flow.lua", case.size, "fan"))
    for _, entry in ipairs(redis("SLOWLOG", "GET", -1)) do
      found.stall = math.max(found.stall or 0, entry[3] / 1000)
    end
    found.stall = found.stall or 1
    return found
  end)
  bench:target("An item's CPU among ten times as many", "%.2f×", cost_ratio(results), { at_most = 1.2 })
  bench:target("Redis's slowest call", "%.0f ms", results[2].stall, { at_most = 50 })
end

return {
  summary = "Workflows at rest, their wakes, and gathers",
  count = 100000,
  parts = { "rest", "memory", "wake", "resume", "rate", "gather" },
  run = function(bench)
    for _, name in ipairs(bench.parts) do
      parts[name](bench)
    end
  end,
}
