local clusters = require "spec.topologies.clusters"
local flow = require "spec.topologies.flow"
local support = require "spec.support"

describe("a RabbitMQ cluster of three", function()
  it("loses nothing when the queue's leader is killed, and then the next one", function()
    local nodes, redis = clusters.rabbitmq(3), support.servers.redis()
    local running = flow {
      env = { MOONPOST_AMQP_URL = clusters.urls(nodes), MOONPOST_REDIS_URL = redis.url },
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
