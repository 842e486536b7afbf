-- Moonpost beside the broker's ceiling, the usual recipe on Node, and BullMQ, each as fast as it can go.

local support = require "spec.support"
local workload = require "spec.bench.workload"

local TUNED, TOPIC = "Moonpost, concurrency 1000", "The same, by a topic exchange"
local DEFAULT = "Moonpost, default settings"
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
  local function moonpost(tuning)
    return function()
      local measured = figures(bench, workload(bench, tuning, "flood.lua", bench.count))
      measured.mark = data_bytes(bench.redis.url) / bench.count
      return measured
    end
  end
  local function ceiling()
    local port, count = tostring(bench.rabbitmq.port), tostring(bench.count)
    return figures(bench, bench:measure { "build/peers/ceiling", port, support.name(), "quorum", count })
  end
  local function recipe()
    local amqp, redis = bench.rabbitmq.port, bench.redis.port
    return figures(bench, bench:node("recipe.js", amqp, redis, support.name(), "quorum", bench.count))
  end
  local function bull()
    return figures(bench, bench:node("bull.js", bench.redis.port, support.name(), bench.count))
  end
  return {
    { name = CEILING, run = ceiling },
    { name = TUNED, run = moonpost { concurrency = 1000, direct = true }, ours = true },
    { name = TOPIC, run = moonpost { concurrency = 1000 }, ours = true },
    { name = DEFAULT, run = moonpost(nil), ours = true },
    { name = RECIPE, run = recipe },
    { name = BULL, run = bull },
  }
end

local function run(bench)
  local list = contestants(bench)
  local medians, bars = bench:interleave(list), {}
  local ours, recipe = medians[TUNED], medians[RECIPE]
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
  bench:table(rows)
  bench:chart("throughput", ("Messages a second, sent and consumed (%d of 256 bytes)"):format(bench.count), bars)
  bench:target("Throughput against the recipe", "%.2f×", ours.rate / recipe.rate, { at_least = 1.5, aim = 2 })
  local share = 100 * ours.rate / medians[CEILING].rate
  bench:target("Throughput against the ceiling", "%.0f%%", share, { at_least = 60, aim = 85 })
  bench:target("CPU against the recipe's", "%.2f×", ours.client / recipe.client, { at_most = 1 / 3, aim = 1 / 5 })
  bench:target("Peak memory", "%.1f MB", ours.megabytes, { at_most = 40, aim = 15 })
  bench:target("Redis memory per done mark", "%.0f bytes", ours.mark, { at_most = 70 })
end

return {
  summary = "One process sends and consumes messages of 256 bytes, on a quorum queue",
  count = 100000,
  by_default = true,
  run = run,
}
