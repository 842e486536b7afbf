local Shop = require "spec.e2e.shop"
local host = require "moonpost.host"
local json = require("moonpost.native").json
local support = require "spec.support"

describe("the command line", function()
  it("gives help and its version, and status 2 for wrong usage", function()
    local shop = Shop.new()
    assert.matches("^moonpost %d+%.%d+", shop:ok("--version").stdout)
    for _, command in ipairs { "run", "dev", "send", "exec", "failed", "status", "validate", "declare", "test" } do
      assert.matches("Usage: moonpost " .. command .. ".*%-%-json", shop:ok(command, "--help").stdout)
    end
    for _, words in ipairs { { "sned" }, { "send" }, { "run", "--roles", "consumr" }, { "status", "--nope" } } do
      assert.equal(2, shop:run(table.unpack(words)).status)
    end
  end)

  it("validates an app with no servers, and names the path of a mistake", function()
    local shop = Shop.new { env = { MOONPOST_AMQP_URL = false, MOONPOST_REDIS_URL = false } }
    assert.same({ "work" }, shop:json("validate", "--json").consumers)
    shop:edit { consumer = "concurency = 2" }
    local result = shop:run "validate"
    assert.equal(1, result.status)
    assert.matches('consumers.work.concurency.*did you mean "concurrency"', result.stderr)
  end)

  it("sends the lines of a file as people save it, and reports a bad one by number", function()
    local shop = Shop.new()
    local input = '\xEF\xBB\xBF{"n":1}\r\n\r\n{"n":\r\n{"m":0}\r\n  {"n":2}'
    local result = shop:run("send", "job", "--id-field", "n", "--json", { input = input })
    assert.equal(1, result.status)
    assert.same({ accepted = 2, refused = 2, queued = 0, status = "sent" }, json.decode(result.stdout))
    assert.matches("line 3: not JSON.*line 4: .*no field", result.stderr)
    assert.matches('did you mean "job"', shop:run("send", "jobs", "{}").stderr)
    shop:start()
    shop:expect("done", { "1", "2" })
  end)

  it("sends lines that end in CR, and says once what a file is that has no line for each message", function()
    local shop = Shop.new()
    local result = shop:run("send", "job", "--json", { input = '{"n":18446744073709551615}\r\r{\r\n{"n":2}\r' })
    assert.equal(2, json.decode(result.stdout).accepted)
    assert.matches("^moonpost: line 3: not JSON", result.stderr)
    local files = { ['\n[\n  "a",\n  "b"\n]\n'] = "jq %-c '%.%[%]'", ["\xFF\xFE1\0\n\0002\0"] = "UTF%-16" }
    for input, words in pairs(files) do
      result = shop:run("send", "job", { input = input })
      assert.same({ 1, "" }, { result.status, result.stdout })
      assert.matches("^moonpost: the input is [^\n]*" .. words .. "[^\n]*\n$", result.stderr)
    end
    assert.equal(2, (shop.broker:depth(shop.name .. ".work")))
  end)

  it("says how to give an id that begins with a dash", function()
    local shop = Shop.new()
    assert.matches("`--id=-4711`", shop:run("send", "job", "{}", "--id", "-4711").stderr, 1, true)
    assert.matches("`-- -4711`", shop:run("failed", "show", "--json", "-4711").stderr, 1, true)
    assert.equal("-4711", shop:json("send", "job", "{}", "--id=-4711", "--json").id)
    assert.equal("-4711", json.decode(shop:run("trace", "--json", "--", "-4711").stdout).id)
  end)

  it("shows the progress of a long send on a terminal", function()
    local shop = Shop.new()
    local line = '(echo {}; until [ -e seen ]; do sleep 0.05; done) | "$PROGRAM" send job'
    local _, options = shop:command { env = { PROGRAM = host.system.executable } }
    local terminal = support.start({ "script", "-qec", line, "/dev/null" }, options)
    terminal:await "sent 1 %(%d+ a second%)"
    shop:write("seen", "")
    assert.equal(0, terminal:wait())
  end)

  it("runs a script with its arguments and the primitives, and fails with it", function()
    local shop = Shop.new()
    local script = shop:script [[
      moonpost.amqp.declare_queue "$APP.raw"
      moonpost.timer.after("1ms", function()
        moonpost.amqp.publish { routing_key = "$APP.raw", body = arg[1] }
      end):join()
      print(moonpost.redis.call("ECHO", moonpost.amqp.get("$APP.raw").body))
    ]]
    assert.equal("--word\n", shop:ok("exec", script, "--word").stdout)
    local result = shop:run("exec", shop:script 'error "boom"')
    assert.equal(1, result.status)
    assert.matches("%.lua:1: boom", result.stderr)
  end)

  it("reports queues, totals and workers, and status 1 when a server is away", function()
    local shop = Shop.new()
    shop:send "a"
    assert.matches("work +1 .*no worker runs it", shop:ok("status").stdout)
    shop:start()
    support.eventually(function()
      local status = shop:status()
      assert.same({ 0, 1, 1 }, { status.consumers[1].ready, status.consumers[1].done, #status.workers })
    end)
    local link = support.proxy(support.servers.amqp_url())
    link:cut()
    local result = shop:run("status", "--json", { env = { MOONPOST_AMQP_URL = link.url } })
    assert.equal(1, result.status)
    assert.is_false(json.decode(result.stdout).servers.rabbitmq.up)
  end)

  it("logs JSON lines on request, which name the message and the consumer", function()
    local shop = Shop.new { handler = 'error "two\\nlines"' }
    local worker = shop:start "--json"
    shop:send "a"
    worker:await "lines[^\n]*\n"
    local failure
    for line in worker:log():gmatch "([^\n]+)\n" do
      local entry = assert(json.decode(line))
      failure = entry.message:find "two\nlines" and entry or failure
    end
    assert.same({ "warn", "a", "work" }, { failure.level, failure.id, failure.consumer })
  end)

  it("starts private servers for `dev`, which the other commands find, and stops them on Ctrl-C", function()
    local app = support.app(
      [[return { name = "$APP", routes = { job = { exchange = "jobs" } }, consumers = {
        work = { exchange = "jobs", bind = "job", handler = function(msg)
          require("moonpost").log.info("got " .. msg.id)
        end },
      } }]],
      { MOONPOST_AMQP_URL = false, MOONPOST_REDIS_URL = false }
    )
    local dev = app:spawn "dev"
    dev:await "starting a private RabbitMQ"
    app:ok("send", "job", "{}", "--id", "early")
    dev:await("got early", 120)
    app:ok("send", "job", "{}", "--id", "hello")
    dev:await "got hello"
    local broker = tonumber(app:read ".moonpost/rabbitmq/pid")
    assert.is_true(host.process.alive(broker))
    dev:signal "INT"
    assert.equal(0, dev:wait())
    assert.is_false(host.process.alive(broker))
    assert.matches("not set", app:run("status").stderr)
  end)

  it("takes --app and --json before the command, and refuses a date that does not exist", function()
    local shop = Shop.new()
    assert.is_true(shop:json("--app", "app.lua", "--json", "validate").valid)
    assert.same({}, shop:json("--json", "--app=app.lua", "failed", "list", "--since", "2024-02-29"))
    assert.equal(2, shop:run("failed", "list", "--since", "2025-02-29").status)
    assert.equal(2, shop:run("--app").status)
  end)

  it("ends a watch whose reader has left, and fails if its output cannot be written", function()
    local _, options = Shop.new():command { env = { PROGRAM = host.system.executable } }
    assert.equal(0, support.start({ "sh", "-c", '"$PROGRAM" status --watch | head -1' }, options):wait())
    local full = support.start({ "sh", "-c", '"$PROGRAM" validate >/dev/full' }, options)
    assert.equal(1, full:wait())
    assert.matches("standard output cannot be written", full:log())
  end)

  it("ends a script that never waits when it is told to stop", function()
    local shop = Shop.new()
    local script = shop:spawn("exec", shop:script 'print "spinning" while true do end')
    script:await "spinning"
    assert.equal(1, script:stop())
  end)

  it("points out a misspelt consumer in a filter", function()
    assert.matches('did you mean "work"', Shop.new():ok("failed", "list", "--consumer", "wrok").stderr)
  end)

  it("runs the specs of an app in another folder, and reports as JSON", function()
    local shop = Shop.new()
    shop:ok("new", "inner")
    local report = shop:json("test", "--app", "inner/app.lua", "--json")
    assert.is_true(#report.successes > 0)
    assert.same({}, report.failures)
  end)
end)
