local clusters = require "spec.topologies.clusters"
local flow = require "spec.topologies.flow"
local support = require "spec.support"

describe("a RabbitMQ cluster of three", function()
  it("loses nothing when the queue's leader is killed, and then the next one", function()
    local nodes, redis = clusters.rabbitmq(3), support.servers.redis()
    local env = { MOONPOST_AMQP_URL = clusters.urls(nodes), MOONPOST_REDIS_URL = redis.url }
    -- On 3.10, retries stall in their wait queue when a leader is lost.
    local is_old = nodes[1]:log():find "RabbitMQ 3%.10%." ~= nil
    local retrying =
      support.app('return { name = "$APP", consumers = { work = { queue = "$APP", handler = print } } }', env)
    assert.equal(is_old, retrying:run("doctor").stdout:find 'set `retry_in = "ledger"`' ~= nil)
    local running = flow {
      env = env,
      retry_in = is_old and "ledger" or "queue",
      redis = function()
        return redis.url
      end,
    }

    local function leader()
      return support.eventually(function()
        local listed = assert(nodes[1]:ctl("list_queues", "name", "leader", "online"))
        local name, online = listed:match "%.work\t(%S+)\t([^\n]*)"
        assert.equal(3, select(2, online:gsub("@", "")))
        for _, node in ipairs(nodes) do
          if node.node == name then
            return node
          end
        end
        return false
      end, "a leader with two followers", 60)
    end

    local first = leader()
    running:survive("queue leader killed", function()
      first:kill()
    end)
    assert(first:start())
    local second = leader()
    running:survive("next leader killed", function()
      second:kill()
    end)
    running:finish()
  end)
end)
