-- Moonpost beside the broker's ceiling, the last release and the usual recipe on Node, each as fast as it can go.

local support = require "spec.support"
local workload = require "spec.bench.workload"

local TUNED, DEFAULT = "Moonpost, concurrency 1000", "Moonpost, default settings"
local OLD_TUNED, OLD_DEFAULT = "Release 0.1.0, concurrency 1000", "Release 0.1.0, default settings"
local CEILING, RECIPE, BULL = "Broker alone (ceiling.c)", "Recipe on Node (recipe.js)", "BullMQ (bull.js)"

local function figures(bench, result, cost)
  assert(result.count == bench.count, "a program handled another number of messages than it was given")
  local per_message = 1e6 / bench.count
  return {
    rate = bench.count / result.seconds,
    client = cost.client * per_message,
    broker = cost.broker * per_message,
    redis = cost.redis * per_message,
    megabytes = cost.peak / 1e6,
  }
end

-- All that a finished run leaves in its Redis is counted as done marks.
local function data_bytes(url)
  local redis = support.redis(url)
  local function used()
    return tonumber(redis("INFO", "memory"):match "used_memory:(%d+)")
  end
  -- A command's first use allocates its statistics.
  redis("CONFIG", "SET", "latency-tracking", "no")
  local before = used()
  redis("FLUSHALL", "SYNC")
  return before - used()
end

local function contestants(bench)
  local function moonpost(setup)
    setup.exchange = bench.exchange
    return function()
      local measured = figures(bench, workload(bench, setup, "flood.lua", bench.count))
      measured.mark = data_bytes(bench.redis.url) / bench.count
      return measured
    end
  end
  local function ceiling()
    local port, queue, count = tostring(bench.rabbitmq.port), support.name(), tostring(bench.count)
    return figures(bench, bench:measure { "build/peers/ceiling", port, queue, "quorum", count, bench.exchange })
  end
  local function recipe()
    local amqp, redis = bench.rabbitmq.port, bench.redis.port
    return figures(bench, bench:node("recipe.js", amqp, redis, support.name(), "quorum", bench.count, bench.exchange))
  end
  local function bull()
    return figures(bench, bench:node("bull.js", bench.redis.port, support.name(), bench.count))
  end
  return {
    { name = CEILING, run = ceiling },
    { name = TUNED, run = moonpost { concurrency = 1000 }, ours = true },
    { name = OLD_TUNED, run = moonpost { concurrency = 1000, release = true } },
    { name = DEFAULT, run = moonpost {}, ours = true },
    { name = OLD_DEFAULT, run = moonpost { release = true } },
    { name = RECIPE, run = recipe },
    -- No target needs it, and it is the slowest.
    bench.draws and { name = BULL, run = bull } or nil,
  }
end

local function note_targets(bench, medians)
  local tuned, default = medians[TUNED], medians[DEFAULT]
  local speed, share = default.rate / medians[RECIPE].rate, 100 * tuned.rate / medians[CEILING].rate
  bench:target("Default settings, against the recipe", "%.2f×", speed, { at_least = 1.5, aim = 1.8 })
  bench:target("Tuned, against the broker's ceiling", "%.0f%%", share, { at_least = 80, aim = 90 })
  local cpu, memory = { at_most = 0.7, aim = 0.5 }, { at_most = 35, aim = 20 }
  bench:target("CPU against the release's, default", "%.2f×", default.client / medians[OLD_DEFAULT].client, cpu)
  bench:target("CPU against the release's, tuned", "%.2f×", tuned.client / medians[OLD_TUNED].client, cpu)
  bench:target("Peak memory, default", "%.1f MB", default.megabytes, memory)
  bench:target("Peak memory, tuned", "%.1f MB", tuned.megabytes, memory)
  bench:target("Redis memory per done mark", "%.0f bytes", tuned.mark, { at_most = 70 })
end

local function run(bench)
  local list = contestants(bench)
  local medians, bars = bench:interleave(list), {}
  local recipe = medians[RECIPE]
  local rows = { { "Program", "Messages/s", "× recipe", "Client µs", "Broker µs", "Redis µs", "Peak MB" } }
  for index, contestant in ipairs(list) do
    local its = medians[contestant.name]
    rows[index + 1] = {
      contestant.name,
      ("%.0f"):format(its.rate),
      ("%.2f"):format(its.rate / recipe.rate),
      ("%.1f"):format(its.client),
      contestant.name == BULL and "" or ("%.1f"):format(its.broker),
      contestant.name == CEILING and "" or ("%.1f"):format(its.redis),
      ("%.1f"):format(its.megabytes),
    }
    bars[index] = { label = contestant.name, value = its.rate, ours = contestant.ours }
  end
  print(("Every program publishes to the %s exchange."):format(bench.exchange))
  bench:table(rows)
  bench:chart("throughput", ("Messages a second, sent and consumed (%d of 256 bytes)"):format(bench.count), bars)
  note_targets(bench, medians)
end

return {
  summary = "One process sends and consumes messages of 256 bytes, on a quorum queue",
  count = 80000,
  runs = 5,
  by_default = true,
  run = run,
}
