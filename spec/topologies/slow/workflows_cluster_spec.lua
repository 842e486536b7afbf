local clusters = require "spec.topologies.clusters"
local support = require "spec.support"

local ORDERS = 30

-- A message, its event's key and each of its items lie in partitions of their own.
local APP = [[
local moonpost = require "moonpost"
local function note(msg, what)
  return function() moonpost.redis.call("APPEND", "{$APP}:" .. msg.id, what) end
end
return {
  name = "$APP",
  partitions = 8,
  routes = { order = { exchange = "$APP" }, paid = { exchange = "$APP" }, item = { exchange = "$APP" } },
  consumers = {
    checkout = {
      exchange = "$APP", bind = "order", awaits = { paid = { exchange = "$APP", bind = "paid" } },
      handler = function(msg)
        msg:step("reserve", note(msg, "r"), { undo = note(msg, "u") })
        local timeout = msg.data.n % 3 == 0 and "200ms" or "1h"
        if not msg:wait("payment", { event = "paid", key = msg.id, timeout = timeout }) then msg:undo "unpaid" end
        local packed = msg:gather("pack", "item", { { n = 1 }, { n = 2 }, { n = 3 } })
        msg:sleep("rest", "50ms")
        msg:step("ship", note(msg, table.concat(packed.results)))
      end,
    },
    item = { exchange = "$APP", bind = "item", handler = function(msg) msg:reply(msg.data.n) end },
  },
}
]]

local function lines(first, step)
  local found = {}
  for n = first, ORDERS, step do
    found[#found + 1] = ('{"n":%d}\n'):format(n)
  end
  return { input = table.concat(found) }
end

it("answers, times out, gathers and undoes across the nodes of a Redis Cluster", function()
  local primaries = clusters.redis_cluster(0)
  local app = support.app(APP, { MOONPOST_REDIS_URL = primaries[1].url })
  local function expect(three)
    support.eventually(function()
      local script = 'for n = 1, %d do io.write(moonpost.redis.call("GET", "{$APP}:" .. n), " ") end'
      assert.equal(three:rep(ORDERS // 3), app:exec(script:format(ORDERS)).stdout)
    end)
  end
  app:start()
  app:start()
  app:ok("send", "paid", "--key-field", "n", lines(1, 3))
  app:ok("send", "order", "--id-field", "n", lines(1, 1))
  expect "r123 r ru "
  for _, primary in ipairs(primaries) do
    assert.is_not_nil(primary.call("KEYS", "*}:done:checkout:*")[1])
  end
  app:ok("send", "paid", "--key-field", "n", lines(2, 3))
  expect "r123 r123 ru "
  for _, primary in ipairs(primaries) do
    support.eventually(function()
      assert.same({ {}, {} }, { primary.call("KEYS", "*}:wait*"), primary.call("KEYS", "*}:gathered:*") })
    end)
  end
end)
