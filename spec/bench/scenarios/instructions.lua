-- The instructions that our process spends on a message outside the kernel, which other load hardly moves.
-- Callgrind counts them, since virtual machines seldom have the processor's own counters. It slows us and not the
-- servers, so batches are as full as they can be. `callgrind_annotate` reads the profiles that are left in build/.

local callgrind = require "spec.bench.callgrind"

local OURS, OLD = "Moonpost", "Release 0.1.0"

local function contestant(bench, name, file)
  local function run()
    return { each = callgrind(bench, { release = name == OLD }, file) }
  end
  return { name = name, run = run }
end

local function run(bench)
  local medians = bench:interleave {
    contestant(bench, OURS, "callgrind.out"),
    contestant(bench, OLD, "callgrind-release.out"),
  }
  local rows = { { "Program", "Instructions a message", "× release" } }
  for index, name in ipairs { OURS, OLD } do
    local each = medians[name].each
    rows[index + 1] = { name, ("%.0f"):format(each), ("%.2f"):format(each / medians[OLD].each) }
  end
  bench:table(rows)
end

return { summary = "Instructions for a message sent and consumed, by callgrind", count = 10000, runs = 1, run = run }
