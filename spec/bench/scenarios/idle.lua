-- What a worker with every role costs while nothing happens.

local builds = require "spec.upgrade.builds"
local host = require "moonpost.host"
local support = require "spec.support"
local task = require "moonpost.async.task"

-- Its CPU time is counted in steps of 10 ms, which is 0.1% of this.
local SECONDS = 10

local function run(bench)
  local function idle()
    local app = bench:app(support.read "spec/bench/app/app.lua")
    local worker = (bench.release and builds.release(app) or app):start()
    local start, before = host.now(), bench.cpu(worker.pid)
    task.sleep(SECONDS)
    assert(not worker:status(), "the worker ended")
    return { share = 100 * (bench.cpu(worker.pid) - before) / (host.now() - start) }
  end
  local medians = bench:interleave { { name = "Moonpost", run = idle } }
  bench:target("Idle CPU, of one core", "%.1f%%", medians.Moonpost.share, { at_most = 0.5 })
end

return { summary = "A worker with no messages, for 10 s", run = run }
