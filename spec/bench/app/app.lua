-- The app that the benchmark measures: one route and one consumer, with every guarantee at its default.

local moonpost = require "moonpost"

return {
  name = "$APP",
  routes = { job = os.getenv "BENCH_DIRECT" and { exchange = "", routing_key = "$APP.work" } or { exchange = "$APP" } },
  consumers = {
    work = {
      exchange = "$APP",
      bind = "job",
      concurrency = math.tointeger(tonumber(os.getenv "BENCH_CONCURRENCY" or "")),
      handler = function(msg)
        moonpost.state.handle(msg, msg.data.n)
      end,
    },
  },
}
