-- The app of the growth scenarios: CONSUMERS consumers, each with a route, and a handler that the environment shapes.

local moonpost = require "moonpost"

local wait, fail = os.getenv "BENCH_WAIT", os.getenv "BENCH_FAIL"
local state = moonpost.state
state.runs = 0

local function handler(msg)
  local n = msg.data.n
  if wait then
    moonpost.sleep(wait)
  end
  if fail == "half" and n % 2 == 0 and msg.attempt == 1 then
    return nil, "not yet"
  end
  state.runs = state.runs + 1
  if fail == "all" then
    msg:reject(("order %d has the wrong %s"):format(n, n % 10 == 0 and "address" or "amount"))
  end
end

local app = { name = "$APP", routes = {}, consumers = {}, limits = { outbox = 2000000 } }
for index = 1, tonumber(os.getenv "BENCH_CONSUMERS" or 1) do
  app.routes["job" .. index] = { exchange = "$APP" }
  app.consumers["work" .. index] = {
    exchange = "$APP",
    bind = "job" .. index,
    concurrency = math.tointeger(tonumber(os.getenv "BENCH_CONCURRENCY" or 1000)),
    dedupe = os.getenv "BENCH_DEDUPE",
    retry = { "100ms" },
    handler = handler,
  }
end
return app
