-- Real servers in groups: a RabbitMQ cluster, a Redis with replicas and sentinels, and a Redis Cluster.

local host = require "moonpost.host"
local support = require "spec.support"

local SLOTS = 16384

local clusters = {}

-- The servers' URLs as one setting.
function clusters.urls(servers, options)
  local urls = {}
  for index, server in ipairs(servers) do
    urls[index] = server.url
  end
  return table.concat(urls, ",") .. (options or "")
end

function clusters.rabbitmq(count)
  local cluster, nodes = { epmd_port = host.system.free_port(), cookie = support.name "cookie" }, {}
  local prefix = host.getenv "MOONPOST_SERVERS"
  support.start {
    prefix and prefix .. "/bin/epmd" or "epmd",
    "-port",
    tostring(cluster.epmd_port),
    "-address",
    "127.0.0.1",
  }
  for index = 1, count do
    nodes[index] = support.servers.rabbitmq { cluster = cluster }
    if index > 1 then
      assert(nodes[index]:ctl "stop_app")
      assert(nodes[index]:ctl("join_cluster", nodes[1].node))
      assert(nodes[index]:ctl "start_app")
    end
  end
  return nodes
end

-- One field of a Redis server's INFO.
function clusters.info(server, field)
  return support.redis(server.url)("INFO"):match("\n" .. field .. ":([^\r]*)")
end

function clusters.await_replica(server)
  support.eventually(function()
    return clusters.info(server, "master_link_status") == "up"
  end, "a replica to catch up")
end

-- A Redis that passes its data to a new replica at once.
function clusters.redis(config, options)
  options = options or {}
  options.config = { "repl-diskless-sync-delay 0", table.unpack(config or {}) }
  return support.servers.redis(options)
end

-- A replica of whatever listens on this port.
function clusters.replica(port)
  local replica = clusters.redis { "replicaof 127.0.0.1 " .. port }
  clusters.await_replica(replica)
  return replica
end

-- Three sentinels, which know the primary as "main", and know each other and its replicas.
function clusters.sentinels(primary, replicas)
  local sentinels = {}
  for index = 1, 3 do
    local config = {
      ("sentinel monitor main 127.0.0.1 %d 2"):format(primary.port),
      "sentinel down-after-milliseconds main 2000",
      "sentinel failover-timeout main 5000",
    }
    sentinels[index] = support.servers.redis { sentinel = true, config = config }
  end
  for _, sentinel in ipairs(sentinels) do
    support.eventually(function()
      return clusters.info(sentinel, "master0"):find(("slaves=%d,sentinels=3"):format(replicas))
    end, "the sentinels to meet")
  end
  return sentinels
end

-- Three primaries, each with its `replicas`. Every node has its `id`, and `call` for commands.
function clusters.redis_cluster(replicas)
  local primaries, all = {}, {}
  local function node()
    local bus = host.system.free_port()
    local server = clusters.redis { "cluster-enabled yes", "cluster-node-timeout 2000", "cluster-port " .. bus }
    server.call, all[#all + 1] = support.redis(server.url), server
    server.id = server.call("CLUSTER", "MYID")
    if all[2] then
      all[1].call("CLUSTER", "MEET", "127.0.0.1", server.port, bus)
    end
    return server
  end
  for index = 1, 3 do
    local primary = node()
    primary.call("CLUSTER", "ADDSLOTSRANGE", SLOTS * (index - 1) // 3, SLOTS * index // 3 - 1)
    primaries[index], primary.replicas = primary, {}
    for at = 1, replicas do
      local replica = node()
      primary.replicas[at] = replica
      support.eventually(function()
        return replica.call("CLUSTER", "REPLICATE", primary.id)
      end, "a node to learn of its primary")
    end
  end
  for _, server in ipairs(all) do
    support.eventually(function()
      local _, known = server.call("CLUSTER", "NODES"):gsub("slave ", "")
      return known == 3 * replicas and server.call("CLUSTER", "INFO"):find "cluster_state:ok"
    end, "the cluster to form")
    if not server.replicas then
      clusters.await_replica(server)
    end
  end
  return primaries
end

return clusters
