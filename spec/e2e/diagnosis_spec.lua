local json = require("moonpost.native").json
local support = require "spec.support"

local APP = [[
local moonpost = require "moonpost"
return {
  name = "$APP",
  routes = {
    order = { exchange = "$APP", trace = true },
    checked = { exchange = "$APP", delivery = "check", expect = { "$APP.work", "crm.contacts" } },
  },
  consumers = {
    work = {
      exchange = "$APP", bind = "#", retry = { "1h" }, trace = true,
      handler = function(msg)
        msg:step("first", function() return { n = 1 } end)
        if msg.data.sleep then moonpost.sleep "20s" end
        if msg.data.reject then msg:reject "no good" end
        assert(not msg.data.fail, "not yet")
      end,
    },
  },
  shutdown = "0s",
}]]

describe("moonpost trace", function()
  local app

  local function trace(id, condition, ...)
    local words = { "trace", id, "--json", ... }
    return support.eventually(function()
      local seen = json.decode(app:run(table.unpack(words)).stdout)
      return condition(seen) and seen
    end)
  end

  local function in_status(status)
    return function(seen)
      return seen.consumers[1] and seen.consumers[1].status == status
    end
  end

  setup(function()
    app = support.app(APP)
    app:start()
  end)

  it("finds a delayed send in the outbox, and no other", function()
    app:ok("send", "order", '{"note":"later-2"}', "--id", "later", "--delay", "1h")
    app:ok("send", "order", "{}", "--id", "later-2", "--delay", "1h")
    local seen = app:json("trace", "later-2", "--json")
    assert.same({ 1, "order", true }, { #seen.outbox, seen.outbox[1].route, seen.outbox[1].delayed })
    assert.near(os.time() + 3600, seen.outbox[1].due_at, 120)
    assert.matches("outbox +order: delayed until", app:ok("trace", "later").stdout)
  end)

  it("shows a running message with its steps", function()
    app:ok("send", "order", '{"sleep":true}', "--id", "slow")
    local seen = trace("slow", function(seen)
      return in_status "running"(seen) and seen.consumers[1].steps.first
    end)
    assert.same({ first = { n = 1 } }, seen.consumers[1].steps)
  end)

  it("shows the attempts of one that waits for a retry, and the record of one that has failed", function()
    app:ok("send", "order", "--id-field", "id", { input = '{"id":"a","fail":true}\n{"id":"b","reject":true}\n' })
    local retrying = trace("a", in_status "retrying").consumers[1]
    assert.equal(1, retrying.attempts)
    assert.matches("app.lua:%d+: not yet", retrying.errors[1].error)
    assert.matches("rejected: no good", trace("b", in_status "failed").failures[1].error)
    assert.matches("work +waiting for a retry in 59m", app:ok("trace", "a").stdout)
  end)

  it("gives the whole timeline of a traced message", function()
    app:ok("send", "order", "{}", "--id", "whole")
    local events = {}
    for index, event in
      ipairs(trace("whole", function(seen)
        return #seen.timeline == 5
      end).timeline)
    do
      events[index] = event.event
    end
    table.sort(events)
    assert.same({ "accepted", "confirmed", "done", "started", "step" }, events)
  end)

  it("names the receipts that have come and those that have not", function()
    app:ok("send", "checked", "{}", "--id", "c")
    local seen = trace("c", function(seen)
      return seen.receipts[1]
    end)
    assert.same(
      { { route = "checked", received = { app.name .. ".work" }, missing = { "crm.contacts" } } },
      seen.receipts
    )
  end)

  it("needs the routing key of another sender's message, and says so", function()
    support.amqp():publish(app.name, "other.key", "{}", { message_id = "foreign" })
    trace("foreign", in_status "done", "--routing-key", "other.key")
    assert.same({}, app:json("trace", "foreign", "--json").consumers)
    local result = app:run("trace", "unheard-of")
    assert.equal(1, result.status)
    assert.matches("--routing-key", result.stdout, 1, true)
  end)
end)

describe("moonpost doctor", function()
  -- The findings that are not "ok", as "level check", and the exit status.
  local function examine(app)
    local result, found = app:run("doctor", "--json"), {}
    for _, finding in ipairs(json.decode(result.stdout).findings) do
      if finding.level ~= "ok" then
        assert.is_string(finding.advice)
        found[finding.level .. " " .. finding.check] = finding.message
      end
    end
    return found, result.status, result.stdout
  end

  it("finds what is not declared and not run, creates nothing, and is content with a running app", function()
    local app = support.app(APP)
    for _ = 1, 2 do
      local found, status = examine(app)
      assert.equal(0, status)
      assert.matches("does not exist yet", found["warn topology"])
      assert.matches("no worker runs the", found["warn roles"])
    end
    app:start()
    local found = examine(app)
    assert.matches("^could not look at the broker's policies", found["note policies"])
    found["note policies"] = nil
    assert.same({}, found)
  end)

  it("names a queue's differing argument, and a route that nothing is bound to", function()
    local app = support.app((APP:gsub('bind = "#"', 'bind = "checked"')))
    support.amqp():call("queue.declare", { queue = app.name .. ".work", durable = true })
    local found, status = examine(app)
    assert.equal(1, status)
    assert.matches("^queue [^ ]+%.work: .*inequivalent arg 'x%-", found["fail topology"])
    assert.matches("route order", found["warn routes"])
  end)

  it("names wrong credentials and a server that is away, without the password", function()
    local amqp_url = support.servers.amqp_url():gsub("//[^@]*@", "//"):gsub("//", "//guest:sesame@")
    local redis_url = "redis://127.0.0.1:" .. require("moonpost.host").system.free_port()
    local _, status, printed =
      examine(support.app(APP, { MOONPOST_AMQP_URL = amqp_url, MOONPOST_REDIS_URL = redis_url }))
    assert.equal(1, status)
    assert.matches("RabbitMQ at [%d.:]+ refused the login", printed)
    assert.matches("Redis at [%d.:]+ is unavailable", printed)
    assert.not_matches("sesame", printed)
  end)

  it("finds a Redis that forgets or evicts although CONFIG is denied, and a broker's alarm", function()
    local config = { "appendonly no", "maxmemory 64mb", "maxmemory-policy allkeys-lru", 'rename-command CONFIG ""' }
    local redis = support.servers.redis { config = config }
    local rabbitmq = support.servers.rabbitmq { config = { "vm_memory_high_watermark.absolute = 1MB" } }
    local app = support.app(APP, { MOONPOST_REDIS_URL = redis.url, MOONPOST_AMQP_URL = rabbitmq.url })
    -- A broker that has only just started may be too slow to give its reason.
    support.eventually(function()
      local found, status = examine(app)
      assert.equal(1, status)
      assert.matches("no append%-only file", found["warn persistence"])
      assert.matches("allkeys%-lru", found["fail eviction"])
      assert.matches("low on memory", found["fail alarm"])
    end)

    -- Nothing is being sent, so these two have to ask.
    support.eventually(function()
      assert.equal("RabbitMQ blocks publishing", app:json("status", "--json").health.headline)
    end)
    local worker = app:start { env = { MOONPOST_ADMIN = "127.0.0.1:0" } }
    local url = worker:await "the dashboard is at (http://[^/]+)/"
    support.eventually(function()
      local _, seen = require("spec.support.admin").http("GET", url .. "/api/overview")
      return seen.health.headline == "RabbitMQ blocks publishing"
    end, "the dashboard's headline to name the alarm")
    assert.equal(0, worker:stop())
  end)

  it("reports an app that does not load", function()
    local found, status = examine(support.app 'return { name = "x", consumer = {} }')
    assert.equal(1, status)
    assert.matches('did you mean "consumers"', found["fail app"])
  end)
end)
