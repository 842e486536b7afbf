local client = require "spec.contract.amqp_client"
local realms = require "spec.contract.realms"
local support = require "spec.support"

local both = realms.both(it)

describe("A queue of RabbitMQ", function()
  both("takes arguments that change nothing here, and those that it does not know", function(connect)
    local amqp = client(connect)
    local classic = amqp:queue { ["x-queue-version"] = 2, ["x-consumer-timeout"] = 3600000, ["x-mine"] = 1 }
    local quorum = amqp:queue { ["x-queue-type"] = "quorum", ["x-quorum-initial-group-size"] = 1 }
    assert.same({ "confirmed", "confirmed" }, { amqp:publish("", classic, "x"), amqp:publish("", quorum, "x") })
  end)

  both("refuses an argument of another type of queue, a bad value, and a change", function(connect)
    local amqp = client(connect)
    local function refusal(name, arguments)
      return (amqp:refused("queue.declare", { queue = name, durable = true, arguments = arguments }))
    end
    local lazy = { ["x-queue-type"] = "quorum", ["x-queue-mode"] = "lazy" }
    assert.matches("invalid arg 'x%-queue%-mode' .* rabbit_quorum_queue", refusal(support.name(), lazy))
    assert.matches("{max_value_exceeded,256}", refusal(support.name(), { ["x-max-priority"] = 256 }))
    assert.matches("unacceptable_type", refusal(support.name(), { ["x-single-active-consumer"] = "yes" }))
    local single = amqp:queue { ["x-single-active-consumer"] = true }
    assert.matches("inequivalent arg 'x%-single%-active%-consumer'.* 'true' of type 'bool'", refusal(single, {}))
  end)

  both(
    "with priorities delivers the highest first, up to its maximum, and keeps that after a requeue",
    function(connect)
      local amqp, bodies = client(connect), {}
      local queue = amqp:queue { ["x-max-priority"] = 5 }
      amqp:publish("", queue, "returned", { priority = 1 })
      local first = amqp:get(queue)
      for _, message in ipairs { { "none" }, { "low", 1 }, { "top", 5 }, { "above", 9 }, { "middle", 3 } } do
        amqp:publish("", queue, message[1], { priority = message[2] })
      end
      amqp.socket:send(1, "basic.nack", { delivery_tag = first.tag, requeue = true })
      for index = 1, 6 do
        bodies[index] = amqp:get(queue).body
      end
      assert.same({ "top", "above", "middle", "returned", "low", "none" }, bodies)
    end
  )

  for _, kind in ipairs { "classic", "quorum" } do
    both(
      ("of type %s feeds a single active consumer, and the next when that one closes"):format(kind),
      function(connect)
        local active, waiting, sender = client(connect), client(connect), client(connect)
        local queue = sender:queue { ["x-queue-type"] = kind, ["x-single-active-consumer"] = true }
        active:call("basic.consume", { queue = queue })
        waiting:call("basic.consume", { queue = queue })
        for _, body in ipairs { "a", "b" } do
          sender:publish("", queue, body)
          assert.equal(body, active:delivery().body)
        end
        active:call("channel.close", { reply_code = 200 })
        assert.same({ "a", "b" }, { waiting:delivery().body, waiting:delivery().body })
      end
    )
  end

  both("with a limit in bytes drops its oldest messages, or refuses and dead-letters new ones", function(connect)
    local amqp = client(connect)
    local dead, dropping = amqp:queue(), amqp:queue { ["x-max-length-bytes"] = 5 }
    local refusing = amqp:queue {
      ["x-max-length-bytes"] = 5,
      ["x-overflow"] = "reject-publish-dlx",
      ["x-dead-letter-exchange"] = "",
      ["x-dead-letter-routing-key"] = dead,
    }
    assert.same({ "confirmed", "confirmed" }, { amqp:publish("", dropping, "old"), amqp:publish("", dropping, "new") })
    assert.same({ "confirmed", "nacked" }, { amqp:publish("", refusing, "old"), amqp:publish("", refusing, "new") })
    assert.same({ "new", "old", "new" }, { amqp:get(dropping).body, amqp:get(refusing).body, amqp:get(dead).body })
  end)
end)
