local clusters = require "spec.topologies.clusters"
local support = require "spec.support"

-- A relay passes each event on under the same key, so it crosses from its identity's partition to that of its key.
local APP = [[
local moonpost = require "moonpost"
return {
  name = "$APP",
  partitions = 8,
  routes = { event = { exchange = "$APP" }, relayed = { exchange = "$APP" } },
  consumers = {
    relay = {
      exchange = "$APP", bind = "event", ordered = true, retry = { "50ms" },
      handler = function(msg)
        assert(msg.data.n ~= 2 or msg.attempt > 1, "not yet")
        msg:send("relayed", msg.data, { key = msg.key })
      end,
    },
    history = {
      exchange = "$APP", bind = "relayed", ordered = true,
      handler = function(msg)
        if msg.data.n == 4 and msg.key == "1" then msg:reject "held" end
        moonpost.redis.call("APPEND", "{$APP}:" .. msg.key, msg.data.n)
      end,
    },
  },
}
]]

it("keeps each key's order on Redis Cluster, and shows and releases a held key there", function()
  local primaries = clusters.redis_cluster(0)
  local app, lines = support.app(APP, { MOONPOST_REDIS_URL = primaries[1].url }), {}
  for index = 0, 59 do
    lines[index + 1] = ('{"k":%d,"n":%d}'):format(index % 12 + 1, index // 12 + 1)
  end
  app:start()
  app:start()
  app:ok("send", "event", "--key-field", "k", { input = table.concat(lines, "\n") })
  support.eventually(function()
    local owners = app:json("keys", "list", "--json").lines
    assert.same({ 1, "history", 2, 1 }, { #owners, owners[1].consumer, owners[1].parked, owners[1].held_keys })
  end)
  app:ok("keys", "release", "history", "1")
  support.eventually(function()
    local read = app:exec 'for key = 1, 12 do io.write(moonpost.redis.call("GET", "{$APP}:" .. key), " ") end'
    assert.equal("1235 " .. ("12345 "):rep(11), read.stdout)
  end)
end)
