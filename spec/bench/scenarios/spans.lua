-- What spans add to the instructions of a message that is sent and consumed, which makes two of them.

local Process = require "spec.support.process"
local callgrind = require "spec.bench.callgrind"

local OFF = "Off"
local CASES = {
  { name = OFF },
  { name = "One in a hundred", ratio = 0.01, protocol = "protobuf", at_most = 5 },
  { name = "All", ratio = 1, protocol = "protobuf", at_most = 60 },
  { name = "All, as JSON", ratio = 1, protocol = "json", at_most = 60 },
}

local function measure(bench, case, file)
  if not case.ratio then
    return { each = callgrind(bench, {}, file), spans = 0 }
  end
  local collector = Process.start { "/usr/bin/python3", "-I", "spec/bench/collector.py" }
  local env = {
    OTEL_EXPORTER_OTLP_ENDPOINT = "http://127.0.0.1:" .. collector:await "listening (%d+)\n",
    OTEL_EXPORTER_OTLP_PROTOCOL = "http/" .. case.protocol,
    OTEL_TRACES_SAMPLER = "parentbased_traceidratio",
    OTEL_TRACES_SAMPLER_ARG = tostring(case.ratio),
  }
  local each, spans = callgrind(bench, { env = env }, file), 0
  for count in collector:output():gmatch "%d+" do
    spans = spans + tonumber(count)
  end
  -- A dropped span is cheaper than an exported one.
  local all = 2 * (bench.count + 2)
  assert(case.ratio < 1 or spans == all, ("the collector got %d of %d spans"):format(spans, all))
  return { each = each, spans = spans }
end

local function run(bench)
  local contestants = {}
  for index, case in ipairs(CASES) do
    contestants[index] = {
      name = case.name,
      run = function()
        return measure(bench, case, ("callgrind-spans-%d.out"):format(index))
      end,
    }
  end
  local medians = bench:interleave(contestants)
  local rows = { { "Sampled", "Spans exported", "Instructions a message", "Added" } }
  for index, case in ipairs(CASES) do
    local figures = medians[case.name]
    local added = 100 * (figures.each / medians[OFF].each - 1)
    rows[index + 1] =
      { case.name, ("%.0f"):format(figures.spans), ("%.0f"):format(figures.each), ("%.1f%%"):format(added) }
    if case.at_most then
      bench:target("Instructions added by spans: " .. case.name:lower(), "%.1f%%", added, { at_most = case.at_most })
    end
  end
  bench:table(rows)
end

return { summary = "Instructions that spans add to a message, by callgrind", count = 10000, runs = 1, run = run }
