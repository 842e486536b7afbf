-- What the growth scenarios share: an app on fresh servers, its phases measured from outside, and their table.

local builds = require "spec.upgrade.builds"
local host = require "moonpost.host"
local json = require("moonpost.native").json
local support = require "spec.support"

local Growth = {}
Growth.__index = Growth

-- `setup` may have:
--   release  true to have the last release run every command
--   name     that of the app. Its queues are then left for the next run, since making hundreds takes long.
function Growth.new(bench, env, setup)
  env, setup = env or {}, setup or {}
  -- Tens of thousands of log lines would be measured too.
  env.MOONPOST_LOG_LEVEL = "error"
  local app = bench:app({}, env)
  app.name = setup.name or app.name
  for name, source in pairs { ["app.lua"] = "growth.lua", ["phase.lua"] = "phase.lua", ["marks.lua"] = "marks.lua" } do
    app:write(name, support.read("spec/bench/app/" .. source))
  end
  app = (setup.release or bench.release) and builds.release(app) or app
  local self = setmetatable({ bench = bench, app = app, figures = {} }, Growth)
  self.app:ok("declare", { timeout = 600 })
  support.cleanup(function()
    local broker = support.amqp(bench.rabbitmq.url)
    for index = 1, setup.name and 0 or tonumber(env.BENCH_CONSUMERS or 1) do
      broker:call("queue.delete", { queue = app.name .. ".work" .. index })
      broker:call("queue.delete", { queue = ("%s.work%d.wait.100ms"):format(app.name, index) })
    end
  end)
  return self
end

-- Measures a command that deals with `count` messages, and adds its figures under `name`.
function Growth:measure(name, count, ...)
  local started = host.now()
  local result, cost = self.bench:measure(self.app:command(...))
  local seconds = type(result) == "table" and result.seconds or host.now() - started
  self.figures[name .. " rate"], self.figures[name .. " peak"] = count / seconds, cost.peak / 1e6
  self.figures[name .. " client"], self.figures[name .. " redis"] = 1e6 * cost.client / count, 1e6 * cost.redis / count
  return result
end

-- Runs app/phase.lua, beside all the roles if it is to handle messages.
function Growth:phase(name, plan, env)
  local roles = plan.handle and "producer,consumer,scanner,failed" or "producer"
  self:measure(name, plan.send or plan.handle, "exec", "--roles", roles, "phase.lua", json.encode(plan), { env = env })
end

function Growth:committed()
  local done = 0
  for _, consumer in ipairs(self.app:json("status", "--json").consumers) do
    done = done + consumer.done
  end
  return done
end

-- The figures, once the servers agree that `count` messages were committed.
function Growth:result(count)
  local done = self:committed()
  assert(done == count, ("%d of %d messages were committed"):format(done, count))
  return self.figures
end

-- Runs `run(size)` for each of `sizes`, and prints a row for each phase and size.
function Growth.compare(bench, sizes, phases, run)
  local contestants = {}
  for index, size in ipairs(sizes) do
    contestants[index] = {
      name = tostring(size),
      run = function()
        return run(size)
      end,
    }
  end
  local medians = bench:interleave(contestants)
  local rows = { { "Phase", "Size", "A second", "Client µs", "Redis µs", "Peak MB" } }
  for _, phase in ipairs(phases) do
    for _, size in ipairs(sizes) do
      local row = { phase, tostring(size) }
      for figure, format in ("rate %.0f client %.1f redis %.1f peak %.1f"):gmatch "(%a+) (%S+)" do
        row[#row + 1] = format:format(medians[tostring(size)][phase .. " " .. figure])
      end
      rows[#rows + 1] = row
    end
  end
  bench:table(rows)
  return medians
end

-- Compares a tenth of the scenario's count with the whole: a message's CPU, ours and Redis's, may grow by a fifth.
function Growth.tenfold(bench, phases, run, sizes)
  sizes = sizes or { bench.count // 10, bench.count }
  local medians = Growth.compare(bench, sizes, phases, run)
  local small, large = medians[tostring(sizes[1])], medians[tostring(sizes[2])]
  for _, phase in ipairs(phases) do
    local function cost(figures)
      return figures[phase .. " client"] + figures[phase .. " redis"]
    end
    bench:target(phase .. ": CPU at ten times the size", "%.2f×", cost(large) / cost(small), { at_most = 1.2 })
    bench:target(
      phase .. ": memory at ten times",
      "%.2f×",
      large[phase .. " peak"] / small[phase .. " peak"],
      { at_most = 1.2 }
    )
  end
  return large
end

return Growth
