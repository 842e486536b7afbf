-- The JSON codec beside the last release's, with the collector's share of the work.

local builds = require "spec.upgrade.builds"
local support = require "spec.support"

local OURS, OLD = "Moonpost", "Release 0.1.0"

local function contestant(bench, name)
  local function run()
    local app = bench:app {
      ["app.lua"] = 'return { name = "$APP" }',
      ["codec.lua"] = support.read "spec/bench/app/json.lua",
    }
    return (bench:measure((name == OLD and builds.release(app) or app):command("exec", "codec.lua", bench.count)))
  end
  return { name = name, run = run }
end

local function run(bench)
  local medians = bench:interleave { contestant(bench, OURS), contestant(bench, OLD) }
  local ours, old = medians[OURS], medians[OLD]
  local rows = { { ("An order of %d bytes"):format(ours.bytes), OURS .. " µs", OLD .. " µs", "Times as fast" } }
  for index, verb in ipairs { "decode", "encode" } do
    local ratio = old[verb] / ours[verb]
    rows[index + 1] = { verb, ("%.2f"):format(ours[verb]), ("%.2f"):format(old[verb]), ("%.2f"):format(ratio) }
  end
  bench:table(rows)
  bench:target("Decoding an order, against the release", "%.2f×", old.decode / ours.decode, { at_least = 2, aim = 4 })
end

return {
  summary = "Decoding and encoding an order",
  count = 20000,
  runs = 5,
  by_default = true,
  run = run,
}
