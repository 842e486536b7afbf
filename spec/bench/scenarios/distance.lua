-- Default settings with Redis in another zone, where round trips count for more than CPU.

local host = require "moonpost.host"
local support = require "spec.support"
local workload = require "spec.bench.workload"

local ROUND_TRIP_MS, PINGS = 5, 20
local OURS, OLD = "Moonpost", "Release 0.1.0"

local function ping_ms(url)
  local redis = support.redis(url)
  redis "PING"
  local start = host.now()
  for _ = 1, PINGS do
    redis "PING"
  end
  return 1000 * (host.now() - start) / PINGS
end

local function contestant(bench, name)
  local function run()
    local delay = support.start { "build/peers/delay", tostring(bench.redis.port), tostring(ROUND_TRIP_MS) }
    local url = "redis://127.0.0.1:" .. delay:await "port (%d+)\n"
    local ping = ping_ms(url)
    local result, cost = workload(bench, { release = name == OLD, redis_url = url }, "flood.lua", bench.count)
    return {
      rate = bench.count / result.seconds,
      client = 1e6 * cost.client / bench.count,
      ping = ping,
      delay = 100 * bench.cpu(delay.pid) / result.seconds,
    }
  end
  return { name = name, run = run }
end

local function run(bench)
  local medians = bench:interleave { contestant(bench, OURS), contestant(bench, OLD) }
  local rows = { { "Program", "Messages/s", "Client µs", "Ping ms", "The delay's own CPU, of one core" } }
  for index, name in ipairs { OURS, OLD } do
    local its = medians[name]
    rows[index + 1] = {
      name,
      ("%.0f"):format(its.rate),
      ("%.1f"):format(its.client),
      ("%.1f"):format(its.ping),
      ("%.0f%%"):format(its.delay),
    }
  end
  bench:table(rows)
  local ratio = medians[OURS].rate / medians[OLD].rate
  bench:target("Redis 5 ms away, against the release", "%.2f×", ratio, { at_least = 3, aim = 6 })
end

return {
  summary = "Default settings, with a round trip of 5 ms to Redis",
  count = 10000,
  runs = 5,
  by_default = true,
  run = run,
}
