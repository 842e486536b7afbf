-- What each view of the dashboard asks of a worker, with a large failed store. The last release fills the store, and
-- then a worker of each version answers from it in turn.

local Growth = require "spec.bench.growth"
local admin = require "spec.support.admin"
local builds = require "spec.upgrade.builds"
local host = require "moonpost.host"
local native = require "moonpost.native"
local support = require "spec.support"

local OURS, OLD = "Moonpost", "Release 0.1.0"
local TURNS, SEARCH_TURNS, DELAYED = 300, 6, 300
-- Two runs of one program differ by about this much.
local NOISE = 1.1

local function get(url, path)
  local status, reply = admin.http("GET", url .. "/api/" .. path)
  return status == 200 and reply or error(("%s answers %d"):format(path, status))
end

local function search(url, words)
  local scanned, cursor = 0, nil
  repeat
    local reply = get(url, "failures?q=" .. native.url_encode(words) .. (cursor and "&cursor=" .. cursor or ""))
    scanned, cursor = scanned + reply.scanned, reply.cursor
  until not cursor
  return scanned
end

local function views(url, count)
  local cause, record = get(url, "causes").causes[1].cause, get(url, "failures?limit=1").failures[1]
  local function asking(path)
    return function(base)
      get(base, path)
    end
  end
  return {
    { "Overview", asking "overview" },
    { "Causes", asking "causes?limit=100" },
    { "A page of one group", asking("failures?cause=" .. cause) },
    { "One failure", asking("failures/" .. native.url_encode(record.ref)) },
    { "A page of delayed sends", asking "delayed" },
    { "Look up", asking("trace?id=" .. native.url_encode(record.id)) },
    {
      "A search through every record",
      function(base)
        assert(search(base, "no such words") == count)
      end,
      SEARCH_TURNS,
    },
  }
end

local function measure(bench, titles)
  local growth = Growth.new(bench)
  local app, old, urls = growth.app, builds.release(growth.app), {}
  growth:phase("send", { send = bench.count })
  app:ok("send", "job1", "--delay", "1h", { input = ("{}\n"):rep(DELAYED) })
  local filler = old:spawn("run", { env = { BENCH_FAIL = "all" } })
  support.eventually(function()
    return filler:status() or app:json("status", "--json").failed.failed == bench.count
  end, "every message to fail", 600)
  filler:stop()
  for name, version in pairs { [OURS] = app, [OLD] = old } do
    local worker = version:start("--log-level", "info", { env = { MOONPOST_ADMIN = "127.0.0.1:0" } })
    urls[name] = worker:await "the dashboard is at (http://[^/]+)/"
  end

  local figures = {}
  for index, view in ipairs(views(urls[OLD], bench.count)) do
    local times = { [OURS] = {}, [OLD] = {} }
    for turn = 1, view[3] or TURNS do
      -- The second of a pair finds the servers' caches warm.
      for _, name in ipairs(turn % 2 == 0 and { OURS, OLD } or { OLD, OURS }) do
        local began = host.now()
        view[2](urls[name])
        table.insert(times[name], 1000 * (host.now() - began))
      end
    end
    titles[index] = view[1]
    figures[OURS .. index], figures[OLD .. index] = bench.median(times[OURS]), bench.median(times[OLD])
  end
  return figures
end

local function run(bench)
  local titles = {}
  local seen = bench:interleave({
    {
      name = "both",
      run = function()
        return measure(bench, titles)
      end,
    },
  }).both
  local rows = { { "View", OURS .. ", ms", OLD .. ", ms", "× release" } }
  for index, title in ipairs(titles) do
    local ours, old = seen[OURS .. index], seen[OLD .. index]
    rows[index + 1] = { title, ("%.2f"):format(ours), ("%.2f"):format(old), ("%.2f"):format(ours / old) }
    bench:target(title .. ", against the release's time", "%.2f×", ours / old, { at_most = NOISE, aim = 1 })
  end
  bench:table(rows)
end

return {
  summary = "The dashboard's views with many failures, beside the release's",
  count = 100000,
  runs = 1,
  run = run,
}
