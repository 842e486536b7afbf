-- What a scenario works with: fresh servers, programs measured from outside, interleaved runs and their report.

local chart = require "spec.bench.chart"
local host = require "moonpost.host"
local json = require("moonpost.native").json
local scope = require "spec.support.scope"
local support = require "spec.support"

local RUN_SECONDS = 1800
-- Linux counts a process's time in hundredths of a second on every architecture that Debian ships.
local TICKS = 100

local Bench = {}
Bench.__index = Bench

-- The options `count`, `runs`, `exchange`, `release` and `draws` are the scenario's to read. Its targets are added to `targets`.
function Bench.new(options)
  return setmetatable(options, Bench)
end

function Bench.machine()
  local processors = support.read "/proc/cpuinfo"
  local _, cores = processors:gsub("%f[^\n\0]processor", "")
  local model, load = processors:match "model name%s*: ([^\n]+)", support.read("/proc/loadavg"):match "%S+"
  return ("Moonpost %s on %d cores (%s); load %s at the start."):format(host.system.version, cores, model or "?", load)
end

-- The value that this share of the values does not exceed.
function Bench.percentile(values, share)
  local sorted = table.move(values, 1, #values, 1, {})
  table.sort(sorted)
  return sorted[math.max(1, math.ceil(#sorted * share))]
end

function Bench.median(values)
  return (Bench.percentile(values, 0.5) + Bench.percentile(values, (#values // 2 + 0.5) / #values)) / 2
end

-- The CPU seconds of a process that is running, with those of its children that have ended.
function Bench.cpu(pid)
  local fields = {}
  for field in support.read("/proc/" .. pid .. "/stat"):match("^.*%) (.*)"):gmatch "%S+" do
    fields[#fields + 1] = tonumber(field) or field
  end
  return (fields[12] + fields[13] + fields[14] + fields[15]) / TICKS
end

-- Runs each contestant `{ name = "...", run = function() return { figure = number } end }` in turn, `runs` times
-- over, so that a slow spell of the machine falls on all of them. Returns the medians by name and figure.
-- Meanwhile `bench.rabbitmq` is the scenario's own broker, and `bench.redis` is new for each run.
function Bench:interleave(contestants)
  if not self.rabbitmq then
    self.rabbitmq = support.servers.rabbitmq()
    print(self.rabbitmq:log():match "Starting (RabbitMQ %S+ on Erlang %S+)" .. ".")
    -- A broker loads its code on first use, which the first contestant should not pay for.
    scope.open()
    self:measure { "build/peers/ceiling", tostring(self.rabbitmq.port), "warm-up", "quorum", "10000", self.exchange }
    scope.close()
  end
  local samples = {}
  for run = 1, self.runs do
    for _, contestant in ipairs(contestants) do
      io.stderr:write(("run %d of %d: %s\n"):format(run, self.runs, contestant.name))
      scope.open()
      self.redis = support.servers.redis()
      local figures = samples[contestant.name] or {}
      for figure, value in pairs(contestant.run()) do
        figures[figure] = figures[figure] or {}
        table.insert(figures[figure], value)
      end
      samples[contestant.name], self.redis = figures, nil
      scope.close()
    end
  end
  for _, figures in pairs(samples) do
    for figure, values in pairs(figures) do
      figures[figure] = Bench.median(values)
    end
  end
  return samples
end

-- Runs `measure(case)` for each case, whose first item is its name. Prints a row for each, and returns their medians.
function Bench:compare(head, columns, cases, measure)
  local contestants, rows, results = {}, { { head } }, {}
  for index, case in ipairs(cases) do
    contestants[index] = {
      name = case[1],
      run = function()
        return measure(case)
      end,
    }
  end
  local medians = self:interleave(contestants)
  for index, case in ipairs(cases) do
    rows[index + 1], results[index] = { case[1] }, medians[case[1]]
    for place, column in ipairs(columns) do
      rows[1][place + 1], rows[index + 1][place + 1] = column[1], column[3]:format(results[index][column[2]])
    end
  end
  self:table(rows)
  return results
end

-- Runs a program whose output, or its last line, is JSON, and returns that. The second result is what the program cost from start to
-- exit: `client`, `broker` and `redis` in CPU seconds, and its `peak` resident bytes.
function Bench:measure(argv, options)
  local usage = support.folder() .. "/usage"
  local function servers_cpu()
    return Bench.cpu(self.rabbitmq.pid), self.redis and Bench.cpu(self.redis.pid) or 0
  end
  options = options or {}
  options.timeout = options.timeout or RUN_SECONDS
  local broker_before, redis_before = servers_cpu()
  local result = support.run({ "/usr/bin/time", "-o", usage, "-f", "%U %S %M", table.unpack(argv) }, options)
  local broker_after, redis_after = servers_cpu()
  if result.status ~= 0 then
    error(("`%s` ended with status %d"):format(table.concat(argv, " "), result.status), 0)
  end
  local user, system, kibibytes = support.read(usage):match "(%S+) (%S+) (%d+)"
  return assert(json.decode(result.stdout) or json.decode(result.stdout:sub(-1e6):match "\n([^\n]*)\n?$")),
    {
      client = tonumber(user) + tonumber(system),
      broker = broker_after - broker_before,
      redis = redis_after - redis_before,
      peak = tonumber(kibibytes) * 1024,
    }
end

-- Measures a script of peers/ under Node.
function Bench:node(script, ...)
  local argv = { "node", "spec/bench/peers/" .. script }
  for _, word in ipairs { ... } do
    argv[#argv + 1] = tostring(word)
  end
  return self:measure(argv, { env = { NODE_PATH = host.files.absolute "build/peers/node_modules" } })
end

-- An app on this run's servers. The arguments are those of `support.app`.
function Bench:app(files, env)
  env = env or {}
  env.MOONPOST_AMQP_URL, env.MOONPOST_REDIS_URL = self.rabbitmq.url, self.redis.url
  return support.app(files, env)
end

-- Prints rows of texts as a Markdown table; the first row is the head.
function Bench:table(rows)
  local widths = {}
  for _, row in ipairs(rows) do
    for column, cell in ipairs(row) do
      widths[column] = math.max(widths[column] or 3, utf8.len(cell))
    end
  end
  print()
  for index, row in ipairs(rows) do
    local cells, rule = {}, {}
    for column, width in ipairs(widths) do
      cells[column] = (row[column] or "") .. (" "):rep(width - utf8.len(row[column] or ""))
      rule[column] = ("-"):rep(width)
    end
    print("| " .. table.concat(cells, " | ") .. " |")
    if index == 1 then
      print("| " .. table.concat(rule, " | ") .. " |")
    end
  end
  io.stdout:flush()
end

-- Notes a figure beside its goal, `{ at_least = x }` or `{ at_most = x }` with an optional `aim`. A miss is reported,
-- and fails nothing.
function Bench:target(name, format, value, goal)
  local function reaches(bound)
    return goal.at_least and value >= bound or goal.at_most and value <= bound
  end
  local bound = goal.at_least or goal.at_most
  self.targets[#self.targets + 1] = {
    name,
    format:format(value),
    (goal.at_least and "≥ " or "≤ ") .. format:format(bound),
    goal.aim and format:format(goal.aim) or "",
    goal.aim and reaches(goal.aim) and "aim met" or reaches(bound) and "met" or "MISSED",
  }
end

function Bench.print_targets(targets)
  if targets[1] then
    print "\n## Targets"
    Bench:table { { "Measure", "Result", "Must reach", "Aim", "Verdict" }, table.unpack(targets) }
  end
end

-- With `--chart`, draws docs/NAME.svg from a list of `{ label, value, ours }`.
function Bench:chart(name, title, bars)
  if self.draws then
    print("\nDrew " .. support.write("docs/" .. name .. ".svg", chart(title, bars)) .. ".")
  end
end

return Bench
