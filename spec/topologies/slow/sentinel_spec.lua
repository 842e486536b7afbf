local clusters = require "spec.topologies.clusters"
local flow = require "spec.topologies.flow"
local support = require "spec.support"

describe("Redis behind sentinels, with replicas=1", function()
  it("loses nothing when the primary is killed with a sentinel, nor when the next one freezes", function()
    local servers = { clusters.redis() }
    servers[2], servers[3] = clusters.replica(servers[1].port), clusters.replica(servers[1].port)
    local sentinels = clusters.sentinels(servers[1], 2)
    local ask = support.redis(sentinels[3].url)
    local function primary()
      local port = tonumber(ask("SENTINEL", "get-master-addr-by-name", "main")[2])
      for _, server in ipairs(servers) do
        if server.port == port then
          return server
        end
      end
    end
    local running = flow {
      env = { MOONPOST_REDIS_URL = clusters.urls(sentinels, "?sentinel=main&replicas=1") },
      redis = function()
        return primary().url
      end,
    }

    local function await_failover(old)
      support.eventually(function()
        return primary() ~= old and clusters.info(primary(), "slave0"):find "online"
      end, "a new primary with a replica", 90)
    end

    running:survive("primary and one sentinel killed", function()
      sentinels[1]:kill()
      servers[1]:kill()
      await_failover(servers[1])
    end)
    local second = primary()
    -- It comes back as a primary with old data, until the sentinels see it.
    assert(servers[1]:start())
    clusters.await_replica(servers[1])
    support.eventually(function()
      return clusters.info(second, "connected_slaves") == "2"
    end)

    running:survive("next primary frozen", function()
      second:signal "STOP"
      await_failover(second)
    end)
    second:signal "CONT"
    clusters.await_replica(second)
    running:finish()
  end)
end)
