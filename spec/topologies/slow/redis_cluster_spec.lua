local clusters = require "spec.topologies.clusters"
local flow = require "spec.topologies.flow"
local support = require "spec.support"
local task = require "moonpost.async.task"

local PARTITIONS = 8

describe("Redis Cluster, with replicas=1", function()
  it("loses nothing while every partition moves, nor when a primary is killed", function()
    local primaries = clusters.redis_cluster(2)
    local running = flow {
      env = { MOONPOST_REDIS_URL = primaries[1].url .. "?replicas=1" },
      partitions = PARTITIONS,
    }

    local function holder(slot)
      for index, primary in ipairs(primaries) do
        if primary.call("CLUSTER", "COUNTKEYSINSLOT", slot) > 0 then
          return primary, primaries[index % 3 + 1]
        end
      end
    end

    local function slot_of(partition)
      return primaries[1].call("CLUSTER", "KEYSLOT", ("{%s:%d}"):format(running.load.app.name, partition))
    end

    -- A few keys at a time, so that scripts arrive while each node holds a part.
    local function move(slot)
      local from, to = holder(slot)
      to.call("CLUSTER", "SETSLOT", slot, "IMPORTING", from.id)
      from.call("CLUSTER", "SETSLOT", slot, "MIGRATING", to.id)
      for count = 1, math.maxinteger do
        local keys = from.call("CLUSTER", "GETKEYSINSLOT", slot, count * count)
        if not keys[1] then
          break
        end
        from.call("MIGRATE", "127.0.0.1", to.port, "", 0, 5000, "KEYS", table.unpack(keys))
        task.sleep(0.05)
      end
      to.call("CLUSTER", "SETSLOT", slot, "NODE", to.id)
      from.call("CLUSTER", "SETSLOT", slot, "NODE", to.id)
    end

    running:survive("all 8 partitions moved", function()
      for partition = 0, PARTITIONS - 1 do
        move(slot_of(partition))
      end
    end)
    assert.matches("is moving slot", running.processes[1]:log())

    -- This is also the only node that the URL names.
    while holder(slot_of(0)) ~= primaries[1] do
      move(slot_of(0))
    end
    running.load.app.env.MOONPOST_REDIS_URL = clusters.urls(primaries)
    running:survive("primary killed", function()
      primaries[1]:kill()
      support.eventually(function()
        local replicas = primaries[1].replicas
        local heir = replicas[replicas[1].call("ROLE")[1] == "master" and 1 or 2]
        return clusters.info(heir, "role") == "master" and clusters.info(heir, "slave0"):find "online"
      end, "a new primary with a replica", 60)
    end)
    running:finish()
  end)

  it("takes a handler's own commands to the node that has their key, and refuses a staged write", function()
    local primaries = clusters.redis_cluster(0)
    local app = support.app(
      [[return {
        name = "$APP",
        routes = { job = { exchange = "$APP" } },
        consumers = {
          work = { exchange = "$APP", bind = "job", retry = {}, handler = function(msg) msg:write("INCR", "n") end },
        },
      }]],
      { MOONPOST_REDIS_URL = primaries[2].url }
    )
    app:start()
    app:exec [[
      for key = 1, 30 do moonpost.redis.call("RPUSH", "list" .. key, key) end
      for key = 1, 30 do assert(moonpost.redis.call("BLPOP", "list" .. key, 1)[2] == tostring(key)) end
      moonpost.send("job", {})
    ]]
    support.eventually(function()
      assert.matches("cannot commit with the done mark on Redis Cluster", app:json("failed", "list", "--json")[1].error)
    end)
  end)
end)
