local client = require "spec.contract.amqp_client"
local realms = require "spec.contract.realms"
local support = require "spec.support"

local both = realms.both(it)

local QUORUM = { ["x-queue-type"] = "quorum" }

describe("RabbitMQ", function()
  both("introduces itself, beats while idle, and says goodbye", function(connect)
    local amqp = client(connect, 1)
    assert.equal("RabbitMQ", amqp.start.server_properties.product)
    assert.is_true(amqp.start.server_properties.capabilities.publisher_confirms)
    assert.same({ channel_max = 2047, frame_max = 131072, heartbeat = 60 }, amqp.tune)
    local before = amqp.socket:traffic()
    support.eventually(function()
      amqp.socket:heartbeat()
      return amqp.socket:traffic() > before
    end)
    amqp.socket:send(0, "connection.close", { reply_code = 200 })
    amqp:expect "connection.close-ok"
  end)

  both("routes by the type of the exchange, once to each queue", function(connect)
    local amqp = client(connect)
    local queue = amqp:queue()
    for _, case in ipairs {
      { "direct", { "a.b", "*" }, { "a.b", "*" }, { "a", "a.b.c", "" } },
      { "fanout", { "a", "b" }, { "a", "z", "" }, {} },
      { "topic", { "a.*" }, { "a.b", "a." }, { "a", "a.b.c", "b.b" } },
      { "topic", { "a.#", "a.b" }, { "a", "a.b", "a.b.c" }, { "ab", "" } },
      { "topic", { "#.z", "*.#.m.#" }, { "z", "a.b.z", "a.m", "a.b.m.c" }, { "z.a", "m", "m.a" } },
      { "topic", { "*" }, { "a" }, { "", "a.b" } },
      { "topic", { "#" }, { "", "a.b" }, {} },
    } do
      local exchange = amqp:exchange(case[1])
      for _, key in ipairs(case[2]) do
        amqp:call("queue.bind", { queue = queue, exchange = exchange, routing_key = key })
      end
      for list, outcome in pairs { [3] = "confirmed", [4] = "returned" } do
        for _, key in ipairs(case[list]) do
          assert.equal(outcome, amqp:publish(exchange, key, ""), case[2][1] .. " and " .. key)
        end
      end
      assert.equal(#case[3], amqp:call("queue.purge", { queue = queue }).message_count)
    end
  end)

  both("returns a message whole once its binding is gone, and then confirms it", function(connect)
    local amqp = client(connect)
    local binding = { queue = amqp:queue(), exchange = amqp:exchange "topic", routing_key = "k" }
    amqp:call("queue.bind", binding)
    assert.equal("confirmed", amqp:publish(binding.exchange, "k", "one"))
    amqp:call("queue.unbind", binding)
    amqp:send(binding.exchange, "k", "two")
    assert.same({ "return", 1, "NO_ROUTE", binding.exchange, "k", "\0\0", "two" }, amqp.peer:event())
    assert.same({ "confirm", 1, 2, false, true }, amqp.peer:event())
    assert.equal(1, amqp:call("queue.delete", { queue = binding.queue }).message_count)
  end)

  both("puts what comes back to a quorum queue behind what came back before, and ahead of the rest", function(connect)
    local amqp, bodies = client(connect), {}
    local queue = amqp:queue(QUORUM)
    for body = 1, 4 do
      amqp:publish("", queue, tostring(body))
    end
    for _, count in ipairs { 3, 1 } do
      local reader = client(connect)
      reader:call("basic.qos", { prefetch_count = count })
      reader:call("basic.consume", { queue = queue })
      for _ = 1, count do
        reader:delivery()
      end
      reader:call("channel.close", { reply_code = 200 })
      support.eventually(function()
        return amqp:depth(queue) == 4
      end)
    end
    for index = 1, 4 do
      bodies[index] = amqp:get(queue).body
    end
    assert.same({ "2", "3", "1", "4" }, bodies)
  end)

  both("also routes by the CC and BCC headers, and hides the latter", function(connect)
    local amqp = client(connect)
    local open, blind = amqp:queue(), amqp:queue()
    amqp:publish("", "nowhere", "x", { headers = { CC = { open }, BCC = { blind } } })
    assert.same({ CC = { open } }, amqp:get(blind).properties.headers)
    assert.equal(1, amqp:depth(open))
  end)

  both("closes the channel over what is missing or not allowed", function(connect)
    local amqp, missing = client(connect), support.name()
    local text, close = amqp:refused("queue.declare", { queue = missing, passive = true })
    assert.same({ reply_code = 404, reply_text = text, class_id = 50, method_id = 10 }, close)
    assert.equal(("NOT_FOUND - no queue '%s' in vhost '/'"):format(missing), text)
    assert.equal(text, (amqp:refused("basic.consume", { queue = missing })))
    amqp:send(missing, "k", "x")
    amqp:send("", "ignored", "x")
    assert.equal(("NOT_FOUND - no exchange '%s' in vhost '/'"):format(missing), (amqp:refused()))
    amqp:send("", "k", "x", { user_id = "other" })
    assert.matches("user_id property set to 'other' but authenticated user was 'guest'$", (amqp:refused()))
    assert.equal("returned", amqp:publish("", missing, "x", { user_id = "guest" }))
    assert.matches("^ACCESS_REFUSED", (amqp:refused("exchange.declare", { exchange = "amq.mine", type = "topic" })))
    assert.matches("default exchange$", (amqp:refused("queue.bind", { queue = amqp:queue(), exchange = "" })))
    assert.equal("PRECONDITION_FAILED - unknown delivery tag 9", (amqp:refused("basic.ack", { delivery_tag = 9 })))
  end)

  both("names the argument in which a declaration differs", function(connect)
    local amqp = client(connect)
    local queue, exchange = amqp:queue { ["x-message-ttl"] = 1000 }, amqp:exchange "topic"
    local function redeclare(durable, arguments)
      local text = amqp:refused("queue.declare", { queue = queue, durable = durable, arguments = arguments })
      return {
        text:match("^PRECONDITION_FAILED %- inequivalent arg '(.*)' for queue '" .. queue .. "' in vhost '/': (.*)"),
      }
    end
    amqp:call("queue.declare", { queue = queue, durable = true, arguments = { ["x-message-ttl"] = 1000 } })
    assert.same({ "durable", "received 'false' but current is 'true'" }, redeclare(false))
    assert.same({ "x-message-ttl", "received '5' but current is '1000'" }, redeclare(true, { ["x-message-ttl"] = 5 }))
    assert.same({ "x-message-ttl", "received none but current is the value '1000' of type 'long'" }, redeclare(true))
    assert.equal("x-queue-type", redeclare(true, { ["x-message-ttl"] = 1000, ["x-queue-type"] = "quorum" })[1])
    assert.matches(
      "inequivalent arg 'type' for exchange .*: received 'direct' but current is 'topic'$",
      (amqp:refused("exchange.declare", { exchange = exchange, type = "direct" }))
    )
  end)

  for kind, arguments in pairs { classic = {}, quorum = QUORUM } do
    both(("delivers from a %s queue up to the prefetch, and again what was not acked"):format(kind), function(connect)
      local amqp, other = client(connect), client(connect)
      local queue = amqp:queue(arguments)
      for number = 1, 4 do
        amqp:publish("", queue, "m" .. number, { message_id = "id" .. number })
      end
      amqp:call("basic.qos", { prefetch_count = 2 })
      amqp:call("basic.consume", { queue = queue, consumer_tag = "mine" })
      local first = amqp:delivery()
      assert.same({ 1, false, "", queue, "m1", "mine", "id1" }, {
        first.tag,
        first.redelivered,
        first.exchange,
        first.routing_key,
        first.body,
        first.consumer,
        first.properties.message_id,
      })
      assert.same({ "m2", 2 }, { amqp:delivery().body, amqp:depth(queue) })
      amqp.socket:ack(1, 2, true)
      assert.same({ "m3", "m4" }, { amqp:delivery().body, amqp:delivery().body })
      amqp.socket:ack(1, 4, false)
      amqp:depth(queue)
      amqp.socket:close()
      local again = other:get(queue)
      assert.same({ "m3", true, 0 }, { again.body, again.redelivered, other:depth(queue) })
      assert.equal(kind == "quorum" and 1 or nil, (again.properties.headers or {})["x-delivery-count"])
    end)

    both(("nacks a publish to a full %s queue"):format(kind), function(connect)
      local amqp = client(connect)
      local queue = amqp:queue { ["x-queue-type"] = kind, ["x-max-length"] = 1, ["x-overflow"] = "reject-publish" }
      assert.equal("confirmed", amqp:publish("", queue, "x"))
      support.eventually(function()
        return amqp:publish("", queue, "x") == "nacked"
      end)
    end)
  end

  both("requeues a nacked message in its place, and dead-letters a rejected one", function(connect)
    local amqp = client(connect)
    local dead = amqp:queue()
    local queue = amqp:queue { ["x-dead-letter-exchange"] = "", ["x-dead-letter-routing-key"] = dead }
    amqp:publish("", queue, "first")
    amqp:publish("", queue, "second")
    amqp.socket:send(1, "basic.nack", { delivery_tag = amqp:get(queue).tag, requeue = true })
    local again = amqp:get(queue)
    assert.same({ "first", true }, { again.body, again.redelivered })
    amqp.socket:send(1, "basic.reject", { delivery_tag = again.tag })
    assert.equal("rejected", amqp:get(dead).properties.headers["x-death"][1].reason)
    amqp.socket:ack(1, again.tag, false)
    assert.matches("unknown delivery tag", (amqp:refused()))
  end)

  both("stops a consumer that cancels, and tells one whose queue is deleted", function(connect)
    local amqp, operator = client(connect), client(connect)
    local queue = amqp:queue()
    local tag = amqp:call("basic.consume", { queue = queue }).consumer_tag
    assert.equal(tag, amqp:call("basic.cancel", { consumer_tag = tag }).consumer_tag)
    operator:publish("", queue, "x")
    assert.equal(1, amqp:call("queue.purge", { queue = queue }).message_count)
    amqp:call("basic.consume", { queue = queue, consumer_tag = "second" })
    operator:call("queue.delete", { queue = queue })
    assert.equal("second", amqp:expect("basic.cancel").consumer_tag)
  end)

  both("passes a message from a wait queue to its work queue, with x-death", function(connect)
    local amqp = client(connect)
    local work = amqp:queue(QUORUM)
    local wait = amqp:queue {
      ["x-queue-type"] = "quorum",
      ["x-message-ttl"] = 50,
      ["x-dead-letter-exchange"] = "",
      ["x-dead-letter-routing-key"] = work,
      ["x-dead-letter-strategy"] = "at-least-once",
      ["x-overflow"] = "reject-publish",
    }
    amqp:publish("", wait, "x", { message_id = "id", headers = { mine = 7 } })
    local back = amqp:get(work)
    local headers = back.properties.headers
    assert.same({ "", work, "id", 7 }, { back.exchange, back.routing_key, back.properties.message_id, headers.mine })
    local time = headers["x-death"][1].time
    assert.is_number(time)
    assert.same(
      { { count = 1, exchange = "", queue = wait, reason = "expired", ["routing-keys"] = { wait }, time = time } },
      headers["x-death"]
    )
    assert.equal(wait, headers["x-first-death-queue"])
  end)

  both("expires a message by its own expiration, which it then removes", function(connect)
    local amqp = client(connect)
    local dead = amqp:queue()
    local queue = amqp:queue { ["x-dead-letter-exchange"] = "", ["x-dead-letter-routing-key"] = dead }
    amqp:publish("", queue, "x", { expiration = "20" })
    local properties = amqp:get(dead).properties
    assert.is_nil(properties.expiration)
    assert.equal("20", properties.headers["x-death"][1]["original-expiration"])
  end)

  both("keeps an exclusive queue for its connection, and no longer", function(connect)
    local owner, other = client(connect), client(connect)
    local queue = owner:call("queue.declare", { exclusive = true }).queue
    assert.matches("^RESOURCE_LOCKED", (other:refused("basic.consume", { queue = queue })))
    owner.socket:close()
    support.eventually(function()
      return other:publish("", queue, "x") == "returned"
    end)
  end)
end)
