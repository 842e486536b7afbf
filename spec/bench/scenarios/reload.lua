-- What a reload of examples/orders costs a worker that has every role: the loop's pause, and memory over many.

local Worker = require "moonpost.worker"
local host = require "moonpost.host"

local MIB = 1 << 20

local function run(bench)
  local function reloads()
    local example, script = host.files.absolute "examples/orders", host.files.absolute "spec/bench/app/reloads.lua"
    local roles = table.concat(Worker.ROLES, ",")
    local result = bench:measure(
      bench:app():command("exec", "--app", example, "--roles", roles, "--log-level", "warn", script, bench.count)
    )
    return {
      median = 1000 * bench.median(result.pauses),
      p99 = 1000 * bench.percentile(result.pauses, 0.99),
      longest = 1000 * bench.percentile(result.pauses, 1),
      early_heap = result.early.heap / MIB,
      late_heap = result.late.heap / MIB,
      early_resident = result.early.resident / MIB,
      late_resident = result.late.resident / MIB,
    }
  end
  local seen = bench:interleave({ { name = "Moonpost", run = reloads } }).Moonpost
  bench:table {
    { "Pause of the loop", "Median", "99th percentile", "Longest" },
    { "ms", ("%.1f"):format(seen.median), ("%.1f"):format(seen.p99), ("%.1f"):format(seen.longest) },
  }
  bench:table {
    { "Memory, MiB", "After 10 reloads", "After " .. bench.count },
    { "Lua's heap", ("%.2f"):format(seen.early_heap), ("%.2f"):format(seen.late_heap) },
    { "Resident", ("%.2f"):format(seen.early_resident), ("%.2f"):format(seen.late_resident) },
  }
  bench:target("Pause of a reload, 99th percentile", "%.1f ms", seen.p99, { at_most = 20 })
  bench:target("Lua's heap, last to tenth reload", "%.2f×", seen.late_heap / seen.early_heap, { at_most = 1.1 })
  bench:target("Resident, last to tenth reload", "%.2f×", seen.late_resident / seen.early_resident, { at_most = 1.1 })
end

return { summary = "Reloads of examples/orders, with orders in flight", count = 1000, run = run }
