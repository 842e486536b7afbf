-- How long a message takes from the start of its send to its handler, when the system has little to do.

local support = require "spec.support"
local workload = require "spec.bench.workload"

local RATE = 100
local OURS, OLD, RECIPE = "Moonpost", "Release 0.1.0", "Recipe on Node (recipe-paced.js)"

local function run(bench)
  local count = bench.count
  local function figures(result)
    assert(#result.latencies == count, "a program timed another number of messages than it was given")
    return { median = 1000 * bench.median(result.latencies), p99 = 1000 * bench.percentile(result.latencies, 0.99) }
  end
  local function moonpost(release)
    return function()
      return figures(workload(bench, { exchange = "default", release = release }, "paced.lua", count, RATE))
    end
  end
  local function recipe()
    local amqp, redis = bench.rabbitmq.port, bench.redis.port
    return figures(bench:node("recipe-paced.js", amqp, redis, support.name(), "quorum", count, RATE))
  end
  local medians = bench:interleave {
    { name = OURS, run = moonpost(false) },
    { name = OLD, run = moonpost(true) },
    { name = RECIPE, run = recipe },
  }
  local rows = { { "Program", "Median ms", "99th percentile ms" } }
  for index, name in ipairs { OURS, OLD, RECIPE } do
    rows[index + 1] = { name, ("%.2f"):format(medians[name].median), ("%.2f"):format(medians[name].p99) }
  end
  bench:table(rows)
  local ours, theirs = medians[OURS], medians[RECIPE]
  bench:target("Median against the recipe's", "%.2f×", ours.median / theirs.median, { at_most = 1 })
  bench:target("99th percentile against the recipe's", "%.2f×", ours.p99 / theirs.p99, { at_most = 1 })
end

return {
  summary = "From send to handler, at 100 messages a second",
  count = 1000,
  run = run,
}
