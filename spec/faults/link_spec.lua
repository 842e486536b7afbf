local new_probe = require "spec.faults.probe"
local support = require "spec.support"

describe("a link to the broker", function()
  local probe, link, env
  before_each(function()
    probe, link = new_probe(), support.proxy(support.servers.amqp_url())
    env = { MOONPOST_AMQP_URL = link.url .. "?heartbeat=1" }
  end)

  local function await_held(direction)
    support.eventually(function()
      return link:held(direction) > 1000
    end, "a body to be cut short")
  end

  it("that goes silent while idle is given up after two heartbeats", function()
    local worker = probe:start(env)
    link:silence()
    worker:await "silent for two heartbeats"
    probe:publish "meanwhile"
    link:restore()
    probe:await_commits "meanwhile"
    probe:finish(worker)
  end)

  it("that goes silent in the middle of a delivery loses nothing", function()
    local worker = probe:start(env)
    link:silence("down", 50000)
    probe:publish("large", ('{"padding":"%s"}'):format(("x"):rep(500000)))
    await_held "down"
    worker:await "silent for two heartbeats"
    assert.equal(0, probe:runs())
    link:cut()
    link:restore()
    probe:await_commits "large"
    probe:finish(worker)
  end)

  it("that goes silent in the middle of a publish has the message sent again", function()
    local script = probe.app:script [[
      moonpost.send("job", {}, { id = "first", wait = "confirm" })
      moonpost.log.info "connected"
      while not os.rename("gate", "gate") do moonpost.sleep "10ms" end
      moonpost.send("job", { padding = ("x"):rep(500000) }, { id = "large", wait = "confirm" })
    ]]
    local worker, sender = probe:start(), probe.app:spawn("exec", script, { env = env })
    sender:await "connected"
    link:silence("up", 50000)
    probe:let_go "gate"
    await_held "up"
    link:silence "down"
    sender:await "silent for two heartbeats"
    link:cut()
    link:restore()
    assert.equal(0, sender:wait())
    probe:await_commits("first", "large")
    probe:finish(worker)
  end)

  it("that is silent does not hold up SIGTERM", function()
    -- Without heartbeats nothing tells the worker of the silence.
    local worker = probe:start { MOONPOST_AMQP_URL = link.url .. "?heartbeat=0" }
    probe:publish("held", '{"hold":"gate"}')
    probe:await_runs(1)
    link:silence()
    probe:let_go "gate"
    assert.equal(0, worker:stop(20))
    link:cut()
    probe:await_ready(1)
    probe:finish(probe:start())
    assert.same({ { held = 1 }, 1 }, { probe:commits(), probe:runs() })
  end)

  it("that is cut during a handler never gets the old tag acked on the new channel", function()
    local worker = probe:start { MOONPOST_AMQP_URL = link.url }
    probe:publish("old", '{"hold":"first"}')
    probe:await_runs(1)
    link:cut()
    -- With its copy out of the way, another message gets tag 1 on the new channel.
    support.eventually(function()
      return probe:broker():get(probe.queue)
    end, "the message to come back")
    probe:publish("new", '{"hold":"second"}')
    link:restore()
    probe:await_runs(1, "new")
    probe:let_go "first"
    probe:await_commits "old"
    -- This one's ack follows any that the old delivery could have caused.
    probe:publish "later"
    probe:await_commits("old", "later")
    worker:kill()
    local back = support.eventually(function()
      return probe:broker():get(probe.queue)
    end, "the unacked message")
    assert.equal("new", back.properties.message_id)
  end)

  it("that is cut 25 times while Redis is away leads to no delivery limit", function()
    local redis_link = support.proxy(support.servers.redis_url())
    -- One worker alone would wait ever longer between its tries.
    for _ = 1, 6 do
      probe:start { MOONPOST_AMQP_URL = link.url, MOONPOST_REDIS_URL = redis_link.url }
    end
    redis_link:cut()
    probe:publish "patient"
    for _ = 1, 25 do
      probe:await_ready(0)
      link:cut()
      probe:await_ready(1)
      link:restore()
    end
    redis_link:restore()
    probe:await_commits "patient"
    assert.equal(1, probe:runs())
  end)
end)
