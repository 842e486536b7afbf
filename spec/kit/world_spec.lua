local World = require "moonpost.testing.world"
local amqp_client = require "spec.contract.amqp_client"
local realms = require "spec.contract.realms"
local redis_client = require "spec.contract.redis_client"
local task = require "moonpost.async.task"

describe("the virtual world", function()
  local world, machine

  before_each(function()
    world = World.new()
    machine = world:machine()
  end)

  local function connect(protocol)
    return realms.connect(protocol, (protocol == "amqp" and world:broker() or world:redis()).url)
  end

  -- Runs a task to its end.
  local function run(fn, on)
    local outcome
    local loop = (on or machine).loop
    loop:spawn(function()
      outcome = { pcall(fn) }
    end)
    assert(world:advance(3600, function()
      return outcome
    end))
    return assert(outcome[1], outcome[2]) and outcome[2]
  end

  describe("clock", function()
    it("stops at each timer of each machine, in order", function()
      local seen = {}
      local function note(name)
        seen[#seen + 1] = name .. world.now
      end
      machine.loop:after(30, note, "a")
      world:machine().loop:after(20, note, "b")
      world:after(25, note, "w")
      machine.loop:after(61, note, "late")
      world:drain()
      assert.same({}, seen)
      world:advance(60)
      assert.same({ "b20.0", "w25.0", "a30.0" }, seen)
      assert.equal(60, machine.host.now())
    end)

    it("reaches a timer by spans whose sum is rounded down", function()
      local fired
      machine.loop:after(1, function()
        fired = true
      end)
      for _ = 1, 10 do
        world:advance(0.1)
      end
      assert.is_true(fired)
    end)

    it("fires polls for 12 seconds after a change, and skips the others", function()
      local times = {}
      local function poll()
        times[#times + 1] = world.now
        machine.loop:poll(5, poll)
      end
      machine.loop:poll(5, poll)
      machine.loop:after(1000, function() end)
      world:advance(86400)
      assert.same({ 5, 10, 1000, 1005, 1010, 86400 }, times)
    end)

    it("steps the wall clocks of a machine and of Redis apart", function()
      local start = machine.host.time()
      machine:step_clock(-3600)
      world:redis():step_clock(60)
      world:advance(1.5)
      assert.same({ start - 3598.5, 1.5 }, { machine.host.time(), machine.host.now() })
      assert.same({ ("%d"):format(start + 61), "500000" }, world:redis():call "TIME")
    end)

    it("reports a livelock across turns, and one within a turn", function()
      world.max_turns = 100
      local function again()
        machine.loop:defer(again, {})
      end
      again()
      assert.error_matches(function()
        world:drain()
      end, "still busy after 100 turns")
      machine:kill()
      machine = world:machine()
      local function respawn()
        machine.loop:spawn(respawn)
      end
      respawn()
      assert.error_matches(function()
        world:drain()
      end, "keep waking each other")
    end)

    it("refuses to be driven from inside itself", function()
      assert.error_matches(function()
        run(function()
          world:drain()
        end)
      end, "cannot be driven from a handler")
    end)
  end)

  it("draws the same bytes from the same seed only", function()
    local function draw(seed)
      local made = World.new { seed = seed }
      return { made:machine().host.random(11), made:machine().host.random(11) }
    end
    assert.same(draw(7), draw(7))
    assert.not_same(draw(7), draw(8))
    assert.not_equal(table.unpack(draw(7)))
    assert.equal(11, #draw(7)[1])
  end)

  describe("machine", function()
    local function hold_a_delivery()
      return run(function()
        local amqp = amqp_client(connect, 10)
        amqp.held = amqp:queue()
        amqp:publish("", amqp.held, "x")
        amqp:get(amqp.held)
        return amqp
      end)
    end

    it("loses its unflushed ack and its timers when it is killed", function()
      local amqp = hold_a_delivery()
      machine.loop:after(5, error, "a dead machine ran")
      machine.loop:spawn(function()
        amqp.socket:ack(1, 1, false)
        machine:kill()
      end)
      world:advance(10)
      assert.same({ 1, 0 }, { world:broker():depth(amqp.held) })
    end)

    it("keeps its deliveries through a short pause, and loses them after two heartbeats", function()
      local amqp, fired = hold_a_delivery(), nil
      machine.loop:after(1, function()
        fired = world.now
      end)
      machine:pause()
      world:advance(19)
      machine:resume()
      world:advance(60)
      assert.same({ 19, 0, 1 }, { fired, world:broker():depth(amqp.held) })
      machine:pause()
      world:advance(20)
      assert.same({ 1, 0 }, { world:broker():depth(amqp.held) })
      assert.equal("closed", amqp.socket:next())
    end)
  end)

  describe("link", function()
    it("keeps its order under uneven delays", function()
      function world.transit()
        return world.random:fraction()
      end
      local replies = run(function()
        local _, socket, receive = redis_client(connect)
        local found = {}
        for number = 1, 20 do
          socket:send { "ECHO", number }
        end
        for number = 1, 20 do
          found[number] = receive()
        end
        return table.concat(found, " ")
      end)
      assert.equal("1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20", replies)
      assert.is_true(world.now > 1)
    end)

    it("can lose the reply to a command that ran", function()
      function world.transit(link, item)
        if item[1] == "reply" then
          link:cut()
        end
      end
      assert.error_matches(function()
        run(function()
          redis_client(connect)("INCR", "n")
        end)
      end, "Connection reset")
      assert.equal("1", world:redis():call("GET", "n"))
    end)

    it("holds traffic and heartbeats while it is silent", function()
      run(function()
        local amqp = amqp_client(connect, 10)
        local queue, received = amqp:queue(), amqp.socket:traffic()
        machine.links[1]:silence()
        amqp:send("", queue, "x")
        task.sleep(15)
        assert.same({ received, 0 }, { amqp.socket:traffic(), (world:broker():depth(queue)) })
        machine.links[1]:restore()
        assert.equal("confirm", amqp.peer:event()[1])
      end)
    end)

    it("is closed and refused while its server is down, which keeps its data but not its scripts", function()
      run(function()
        local call, _, receive = redis_client(connect)
        local sha = call("SCRIPT", "LOAD", "return 1")
        call("SET", "k", "v")
        world:redis():down()
        assert.error_matches(receive, "closed")
        assert.same({ "closed", "Connection refused" }, connect("redis"):event())
        world:redis():up()
        assert.same({ "v", { 0 } }, { world:redis():call("GET", "k"), redis_client(connect)("SCRIPT", "EXISTS", sha) })
      end)
    end)
  end)

  describe("broker", function()
    it("blocks only connections that publish, until the alarm ends", function()
      run(function()
        local broker, publisher, other = world:broker(), amqp_client(connect), amqp_client(connect)
        local queue = publisher:queue()
        broker:block()
        publisher:send("", queue, "x")
        assert.equal("low on memory", publisher:expect("connection.blocked").reason)
        assert.equal(0, other:depth(queue))
        broker:unblock()
        publisher:expect "connection.unblocked"
        assert.same({ "confirm", 1 }, { publisher.peer:event()[1], other:depth(queue) })
      end)
    end)

    it("nacks, returns and duplicates as told, and records each publish", function()
      run(function()
        local broker, amqp = world:broker(), amqp_client(connect)
        local queue = amqp:queue()
        function broker.fate(message)
          return message.body
        end
        for fate, expected in pairs {
          nack = { "nacked", 0 },
          ["nack-kept"] = { "nacked", 1 },
          ["return"] = { "returned", 0 },
          duplicate = { "confirmed", 2 },
        } do
          assert.same(expected, { amqp:publish("", queue, fate), broker:queue(queue):purge() })
          assert.equal(expected[1], broker.published[#broker.published].outcome)
        end
      end)
    end)

    it("closes the channel over a message that is too large", function()
      world:broker().max_message_size = 4
      run(function()
        local amqp = amqp_client(connect)
        amqp:send("", "k", "12345")
        assert.equal("PRECONDITION_FAILED - message size 5 is larger than configured max size 4", (amqp:refused()))
      end)
    end)
  end)

  describe("Redis", function()
    it("names what it lacks, even to a script that hides the error", function()
      assert.error_matches(function()
        world:redis():call("xadd", "stream", "*", "a", 1)
      end, "lacks the command XADD")
      world:redis():call("EVAL", "pcall(function() return bit.band(1, 2) end)", 0)
      assert.same(
        { "the test kit's Redis lacks the command XADD", "the test kit's Redis lacks bit in scripts" },
        world.lacking
      )
    end)

    it("refuses commands as a loading, a full and a demoted server do", function()
      run(function()
        local redis, call = world:redis(), redis_client(connect)
        redis.condition = "loading"
        assert.matches("^LOADING", call("GET", "k").err)
        redis.condition = "replica"
        assert.matches("^READONLY", call("EVAL", "redis.call('GET', 'k') redis.call('DEL', 'k')", 0).err)
        redis.condition = "full"
        assert.matches("^OOM", call("SET", "k", "v").err)
        assert.equal("OK", call("EVAL", "redis.call('DEL', 'k') return redis.call('SET', 'k', 'v')", 0))
      end)
    end)
  end)
end)
