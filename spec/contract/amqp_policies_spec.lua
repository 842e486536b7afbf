local client = require "spec.contract.amqp_client"
local realms = require "spec.contract.realms"
local support = require "spec.support"
local task = require "moonpost.async.task"

local both = realms.both(it, "managed")

local function quorum(arguments)
  arguments = arguments or {}
  arguments["x-queue-type"] = "quorum"
  return arguments
end

local function leading_to(queue, arguments)
  arguments["x-dead-letter-exchange"], arguments["x-dead-letter-routing-key"] = "", queue
  return quorum(arguments)
end

local function is_version_3(amqp)
  return amqp.start.server_properties.version:find "^3%." ~= nil
end

-- Publishes to a queue and declares it passively. Gives the reply code with which the broker closes, if it does.
-- It has a connection of its own, since a queue that goes at that moment can cost the confirm, or the connection.
local function visit(connect, queue)
  local amqp = client(connect)
  amqp:send("", queue, "x")
  amqp.socket:send(1, "queue.declare", { queue = queue, passive = true })
  local event
  repeat
    event = amqp.peer:event()
  until event[1] ~= "confirm" and event[1] ~= "return"
  amqp.socket:close()
  return (event[4] or {}).reply_code
end

describe("A policy of RabbitMQ", function()
  for _, case in ipairs { { policy = 1, argument = 9 }, { policy = 9, argument = 1 } } do
    local title = "of %d deliveries and an argument of %d come to the lower, and a closed channel is a return"
    both(title:format(case.policy, case.argument), function(connect, policy)
      local amqp, name = client(connect), support.name()
      policy(name, { ["delivery-limit"] = case.policy })
      local dead = amqp:queue()
      amqp:queue(leading_to(dead, { ["x-delivery-limit"] = case.argument }), name)
      amqp:publish("", name, "x")
      for _ = 1, 2 do
        assert.equal("x", amqp:get(name).body)
        amqp:call("channel.close", { reply_code = 200 })
        amqp:open()
      end
      assert.equal("delivery_limit", amqp:get(dead).properties.headers["x-death"][1].reason)
    end)
  end

  both("shortens a wait, and so does an operator's beside it", function(connect, policy)
    local amqp, name = client(connect), support.name()
    policy(name, { ["message-ttl"] = 3000000 })
    policy(name, { ["message-ttl"] = 20 }, { operator = true })
    local dead = amqp:queue()
    amqp:queue(leading_to(dead, { ["x-message-ttl"] = 3600000 }), name)
    amqp:publish("", name, "x")
    assert.equal("expired", amqp:get(dead).properties.headers["x-death"][1].reason)
  end)

  both("with a length drops the oldest messages, and confirms the new ones", function(connect, policy)
    local amqp, name = client(connect), support.name()
    policy(name, { ["max-length"] = 2 })
    amqp:queue(quorum(), name)
    for number = 1, 4 do
      assert.equal("confirmed", amqp:publish("", name, "m" .. number))
    end
    assert.same({ "m3", "m4" }, { amqp:get(name).body, amqp:get(name).body })
  end)

  both("of drop-head overrides a quorum queue's reject-publish", function(connect, policy)
    local amqp, name = client(connect), support.name()
    policy(name, { ["max-length"] = 1, overflow = "drop-head" })
    amqp:queue(quorum { ["x-overflow"] = "reject-publish" }, name)
    for number = 1, 4 do
      assert.equal("confirmed", amqp:publish("", name, "m" .. number))
    end
    assert.equal("m4", amqp:get(name).body)
  end)

  both("expires a quorum queue that is only published to and declared, but not one in use", function(connect, policy)
    local amqp, user, prefix = client(connect), client(connect), support.name()
    policy(prefix, { expires = 6000 })
    local read, touched = amqp:queue(quorum(), prefix .. "read"), amqp:queue(quorum(), prefix .. "touched")
    local consumed = amqp:queue(quorum(), prefix .. "consumed")
    user:call("basic.consume", { queue = consumed })
    local unused = amqp:queue(quorum(), prefix .. "unused")
    support.eventually(function()
      amqp.socket:send(1, "basic.get", { queue = read })
      amqp:delivery()
      amqp:call("basic.cancel", { consumer_tag = amqp:call("basic.consume", { queue = touched }).consumer_tag })
      task.sleep(0.1)
      return visit(connect, unused) == 404
    end)
    assert.same({ 0, 0, 0 }, { user:depth(read), user:depth(touched), user:depth(consumed) })
  end)
end)

describe("RabbitMQ", function()
  both("refuses a stream's offset for other queues, and delivers nothing", function(connect)
    local amqp = client(connect)
    for _, arguments in ipairs { {}, quorum() } do
      local consume = { queue = amqp:queue(arguments), arguments = { ["x-stream-offset"] = "next" } }
      amqp:publish("", consume.queue, "x")
      assert.matches("invalid arg 'x%-stream%-offset'", (amqp:refused("basic.consume", consume)))
    end
  end)

  both("takes a classic queue for the same with its type stated and without", function(connect)
    local amqp, classic = client(connect), { ["x-queue-type"] = "classic" }
    amqp:queue(classic, amqp:queue())
    amqp:queue(nil, amqp:queue(classic))
  end)

  both("spends no delivery on a consumer without credit, which only RabbitMQ 3 knows", function(connect)
    local amqp = client(connect)
    local queue = amqp:queue(quorum())
    amqp:publish("", queue, "x")
    local arguments = { ["x-credit"] = { credit = 0, drain = false } }
    amqp:call("basic.consume", { queue = queue, consumer_tag = "idle", arguments = arguments })
    if is_version_3(amqp) then
      amqp:call("basic.cancel", { consumer_tag = "idle" })
      assert.is_false(amqp:get(queue).redelivered)
    else
      assert.equal("x", amqp:delivery().body)
    end
  end)
end)
