-- `./dev bench`: runs the scenarios named, each of which is a file in scenarios/.
--
-- A scenario returns `{ summary = "...", count = N, runs = N, by_default = true, run = function(bench) ... end }`, where
-- `count` is its usual size, `runs` is three unless given, and `bench` is described in bench.lua. Whatever it starts
-- through spec.support ends with it.

local Bench = require "spec.bench.bench"
local argparse = require "argparse"
local errors = require "moonpost.errors"
local host = require "moonpost.host"
local list = require "moonpost.testing.list"
local scope = require "spec.support.scope"
local text = require "moonpost.text"

local scenarios, defaults, listing =
  {}, {}, { "Scenarios (those with * run by default, and measure the speed targets):" }
for _, file in ipairs(assert(host.files.list "spec/bench/scenarios")) do
  local name = file:match "^(.*)%.lua$"
  if name then
    local scenario = require("spec.bench.scenarios." .. name)
    scenarios[name] = scenario
    defaults[#defaults + 1] = scenario.by_default and name or nil
    listing[#listing + 1] = ("  %s %-12s %s"):format(scenario.by_default and "*" or " ", name, scenario.summary)
  end
end

local function positive(word)
  local number = math.tointeger(tonumber(word))
  return number and number > 0 and number or nil, ("%s is not a whole number above 0"):format(text.quote(word))
end

local parser = argparse("./dev bench", "Measures Moonpost on fresh private servers.", table.concat(listing, "\n"))
parser:argument("name", "A scenario."):args "*"
parser:option("--count", "The size of a run, in place of each scenario's own."):convert(positive)
parser:option("--runs", "How many runs each median is taken over: five for those with *."):convert(positive)
parser:option("--exchange", "What every program of `throughput` publishes to.", "topic"):choices { "topic", "default" }
parser:option("--part", "A table of `keys` or `workflows`, in place of all."):count "*"
parser:flag("--release", "Run the last release in place of this build, in `idle` and the scenarios of growth.")
parser:flag("--chart", "Also measure BullMQ, and draw the charts into docs/.")

local parsed, args = parser:pparse { ... }
if not parsed then
  io.stderr:write("dev: ", args, " (see ./dev bench --help)\n")
  return 2
end
local names = args.name[1] and args.name or defaults
for _, name in ipairs(names) do
  if not scenarios[name] then
    errors.raise("usage", "unknown scenario %s (%s)", text.quote(name), text.suggest(name, scenarios))
  end
  for _, part in ipairs(scenarios[name].parts and args.part or {}) do
    if not list.find(scenarios[name].parts, part) then
      errors.raise(
        "usage",
        "%s has no part %s (try %s)",
        name,
        text.quote(part),
        table.concat(scenarios[name].parts, ", ")
      )
    end
  end
end

print(Bench.machine())
local targets = {}
for _, name in ipairs(names) do
  local bench = Bench.new {
    count = args.count or scenarios[name].count,
    runs = args.runs or scenarios[name].runs or 3,
    exchange = args.exchange,
    parts = args.part[1] and args.part or scenarios[name].parts,
    draws = args.chart,
    release = args.release,
    targets = targets,
  }
  local size = scenarios[name].count and ("Count: %d. "):format(bench.count) or ""
  print(("\n## %s\n\n%s. %sRuns for each median: %d."):format(name, scenarios[name].summary, size, bench.runs))
  io.stdout:flush()
  scope.open()
  scenarios[name].run(bench)
  scope.close()
end
Bench.print_targets(targets)
return 0
