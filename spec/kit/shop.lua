-- A small app in the test kit, which ends with the spec: the route "order" leads to the consumer "work".

local support = require "spec.support"
local testing = require "moonpost.testing"

local shop = {}

-- `consumer` adds to the consumer's keys, and `more` to the app's. "done" is a route to the consumer "next".
function shop.app(handler, consumer, more)
  local work = { exchange = "orders", bind = "order.#", retry = { "10s", "1m" }, handler = handler }
  local app = {
    name = "shop",
    routes = { order = { exchange = "orders" }, done = { exchange = "orders" } },
    consumers = { work = work, next = { exchange = "orders", bind = "done", handler = function() end } },
  }
  for target, keys in pairs { [work] = consumer or {}, [app] = more or {} } do
    for key, value in pairs(keys) do
      target[key] = value
    end
  end
  return app
end

function shop.launch(options)
  local t = testing.start(options)
  support.on_failure("the workers' log", function()
    local lines = {}
    for index, entry in ipairs(t.logs) do
      lines[index] = ("%s %s %s"):format(entry.time, entry.level, entry.message)
    end
    return table.concat(lines, "\n")
  end)
  support.cleanup(function()
    t:stop()
  end)
  return t
end

function shop.start(...)
  return shop.launch { app = shop.app(...) }
end

-- The outcome for "work" in short: its status, attempts and runs.
function shop.outcome(t, id)
  local outcome = t:outcome("work", id)
  return { outcome.status, outcome.attempts, outcome.runs }
end

return shop
