-- Counts the instructions that our process spends on each message of app/flood.lua. `setup` is that of workload.lua,
-- and the profile is left in build/.

local host = require "moonpost.host"
local support = require "spec.support"
local workload = require "spec.bench.workload"

return function(bench, setup, file)
  local profile = host.files.absolute "build" .. "/" .. file
  setup.under = { "valgrind", "--tool=callgrind", "--quiet", "--callgrind-out-file=" .. profile }
  local function instructions(count)
    workload(bench, setup, "flood.lua", count)
    return tonumber(support.read(profile):match "\ntotals: (%d+)")
  end
  -- Starting and stopping are taken off.
  local fixed = instructions(1)
  return (instructions(1 + bench.count) - fixed) / bench.count
end
