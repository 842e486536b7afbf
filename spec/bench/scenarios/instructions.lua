-- The instructions that our process spends on a message outside the kernel, which other load hardly moves.
-- Callgrind counts them, since virtual machines seldom have the processor's own counters. It slows us and not the
-- servers, so batches are as full as they can be. `callgrind_annotate` reads the profiles that are left in build/.

local host = require "moonpost.host"
local support = require "spec.support"
local workload = require "spec.bench.workload"

local OURS, OLD = "Moonpost", "Release 0.1.0"

local function contestant(bench, name, file)
  local profile = host.files.absolute "build" .. "/" .. file
  local function instructions(count)
    local under = { "valgrind", "--tool=callgrind", "--quiet", "--callgrind-out-file=" .. profile }
    workload(bench, { release = name == OLD, under = under }, "flood.lua", count)
    return tonumber(support.read(profile):match "\ntotals: (%d+)")
  end
  local function run()
    -- Starting and stopping are taken off.
    local fixed = instructions(1)
    return { each = (instructions(1 + bench.count) - fixed) / bench.count }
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
