-- Hot reload, through the program and on real servers.

local json = require("moonpost.native").json
local support = require "spec.support"

local eventually = support.eventually

-- `$MORE` stands for further keys. The handler notes which version of it ended each message.
local APP = [[
return {
  name = "$APP",
  routes = { job = { exchange = "$APP" } },
  consumers = { work = { exchange = "$APP", bind = "job", handler = require "handlers.work" } },
  $MORE
}]]
local HANDLER = [[
local moonpost = require "moonpost"
return function(msg)
  moonpost.state.seen = (moonpost.state.seen or 0) + 1
  if msg.data.hold then
    moonpost.redis.call("INCR", "$APP:held")
    repeat moonpost.sleep "10ms" until moonpost.redis.call("GET", "$APP:go")
  end
  msg:write("RPUSH", "$APP:ends", ("%s $VERSION %d"):format(msg.id, moonpost.state.seen))
end]]

local function app_text(more)
  return (APP:gsub("%$MORE", more or ""))
end

local function handler(version)
  return (HANDLER:gsub("%$VERSION", version))
end

describe("a reload", function()
  local app, redis

  local function await_ends(...)
    local expected = { ... }
    eventually(function()
      assert.same(expected, redis("LRANGE", app.name .. ":ends", 0, -1))
    end)
  end

  local function send(id, data)
    app:ok("send", "job", data or "{}", "--id", id)
  end

  -- The error of each worker, after a reload that all must refuse.
  local function refusals(...)
    local result, reasons = app:run("reload", "--json", ...), {}
    assert.equal(1, result.status)
    for index, answer in ipairs(json.decode(result.stdout)) do
      assert.is_false(answer.ok)
      reasons[index] = answer.error
    end
    return reasons, result.stderr
  end

  before_each(function()
    app, redis = support.app { ["app.lua"] = app_text(), ["handlers/work.lua"] = handler "v1" }, support.redis()
  end)

  it("lets a message in flight end on its own generation, once, and keeps the state and the connections", function()
    local proxies = { support.proxy(app.env.MOONPOST_AMQP_URL), support.proxy(app.env.MOONPOST_REDIS_URL) }
    local worker = app:start { env = { MOONPOST_AMQP_URL = proxies[1].url, MOONPOST_REDIS_URL = proxies[2].url } }
    send("a", '{"hold": true}')
    eventually(function()
      return redis("GET", app.name .. ":held")
    end)
    local connections = { proxies[1]:accepted(), proxies[2]:accepted() }

    app:write("handlers/work.lua", handler "v2")
    worker:signal "HUP"
    worker:await "reloaded generation=2"
    send "b"
    await_ends "b v2 2"
    redis("SET", app.name .. ":go", 1)
    await_ends("b v2 2", "a v1 2")

    assert.same(connections, { proxies[1]:accepted(), proxies[2]:accepted() })
    assert.equal(0, worker:stop())
    assert.equal("1", redis("GET", app.name .. ":held"))
    assert.equal(0, (support.amqp():depth(app.name .. ".work")))
  end)

  it("reaches every worker, and says which refused and why", function()
    app:write("app.lua", 'assert(not (os.getenv "PICKY" and io.open "flag"), "not today")\n' .. app_text())
    local willing, picky = app:start(), app:start { env = { PICKY = "1" } }
    app:write("flag", "")
    local result = app:run "reload"
    assert.equal(1, result.status)
    assert.matches((":%d:%%x+ took generation 2\n"):format(willing.pid), result.stdout)
    assert.matches(
      (":%d:%%x+ refused, and keeps generation 1:\n  app.lua:1: not today"):format(picky.pid),
      result.stdout
    )
    local generations = {}
    for _, report in ipairs(app:json("status", "--json").workers) do
      generations[report.pid] = report.generation
    end
    assert.same({ [willing.pid] = 2, [picky.pid] = 1 }, generations)
  end)

  it("answers two operators who ask at the same moment", function()
    local worker = app:start()
    worker:signal "STOP"
    local askers, token = {}, false
    for index = 1, 2 do
      askers[index] = app:spawn "reload"
      token = eventually(function()
        local request = redis("GET", ("{%s:0}:reload"):format(app.name))
        return request ~= token and request
      end)
    end
    worker:signal "CONT"
    assert.same({ 0, 0 }, { askers[1]:wait(30), askers[2]:wait(30) })
  end)

  it("changes nothing when the new code is bad, and gives the file and line", function()
    local worker = app:start()
    local leak = 'local m = require "moonpost"; m.spawn(m.redis.call, "SET", "$APP:leak", 1)\n'
    for index, case in ipairs {
      { "handlers/work.lua", "\nreturn function(", "handlers/work.lua:2: " },
      { "handlers/work.lua", leak .. 'error "boom"', "handlers/work.lua:2: boom" },
      { "handlers/work.lua", "\nwhile true do pcall(pairs, {}) end", "handlers/work.lua:2: used the CPU" },
      { "handlers/work.lua", '\nrequire "absent"', 'handlers/work.lua:2: module "absent" not found' },
      { "handlers/work.lua", "\27Lua", "handlers/work.lua: the file is not Lua source" },
      { "app.lua", app_text "}", "app.lua:6: " },
      { "app.lua", app_text "timer = {}", "app.lua: timer: unknown key" },
      { "app.lua", app_text "partitions = 2", "partitions cannot change in a reload, since" },
      { "app.lua", app_text():gsub("handler =", 'queue_type = "classic", %0'), "x-queue-type" },
    } do
      local good = app:read(case[1])
      app:write(case[1], case[2])
      local asking = index ~= 3 and app:spawn("reload", "--json") or worker:signal "HUP"
      worker:await(("reload refused.*"):rep(index))
      assert.matches(case[3], worker:log():match ".*reload refused(.*)", 1, true)
      if asking then
        assert.equal(1, asking:wait())
        assert.matches(case[3], json.decode(asking:output())[1].error, 1, true)
      end
      app:write(case[1], good)
    end
    send "a"
    await_ends "a v1 1"
    assert.equal(1, app:json("status", "--json").workers[1].generation)
    assert.is_false(redis("GET", app.name .. ":leak"))
  end)

  it("that was refused leaves an operator's commands working, unless the broken file may hold settings", function()
    app:start()
    app:write("handlers/work.lua", 'require "handlers.absent"')
    refusals()
    assert.matches("warning: .*handlers/work.lua:1: ", app:ok("send", "job", "{}", "--id", "a").stderr)
    await_ends "a v1 1"
    assert.equal(1, app:json("status", "--json").workers[1].generation)
    assert.equal(1, app:run("validate").status)

    app:write("settings.lua", "KEY = = 1")
    app:write("app.lua", 'require "settings" ' .. app_text():gsub("job = {", "%0 routing_key = KEY,"))
    local result = app:run("send", "job", "{}")
    assert.equal(1, result.status)
    assert.matches("^moonpost: settings.lua:1: ", result.stderr)
  end)

  it("finds the workers by a name that app.lua computes, but never by a mere guess", function()
    local other = support.app 'return { name = "$APP" }'
    other:start()
    app.env.NAME = app.name
    app:write("app.lua", app_text():gsub('name = "%$APP"', 'name = os.getenv "NAME"'))
    app:start()
    app:write("handlers/work.lua", "return return")
    assert.matches("^handlers/work.lua:1: ", refusals()[1])

    app:write("app.lua", ('local partner = { name = "%s" } return return'):format(other.name))
    local reasons, complaint = refusals()
    assert.same({}, reasons)
    assert.matches("app.lua:1: .*give it with %-%-name", complaint)
    assert.equal(1, other:json("status", "--json").workers[1].generation)

    app:write("app.lua", 'return { name = "renamed" }')
    assert.matches("name cannot change in a reload", refusals("--name", "$APP")[1])
  end)

  it(
    "adds, changes and removes consumers, routes and timers, and a removed consumer's queue keeps its messages",
    function()
      local worker, amqp = app:start(), support.amqp()
      local function deploy(timer, binding)
        app:write(
          "app.lua",
          ([[
        local moonpost = require "moonpost"
        local function note(msg) msg:write("SADD", "$APP:heard", msg.routing_key) end
        return {
          name = "$APP",
          routes = { job = { exchange = "$APP" }, news = { exchange = "$APP", routing_key = "KEY" } },
          consumers = { audit = { exchange = "$APP", bind = "KEY", handler = note } },
          timers = { TIMER = { every = "20ms", handler = function()
            moonpost.redis.call("INCR", "$APP:TIMER")
            moonpost.send("news", {})
          end } },
        }]]):gsub("TIMER", timer):gsub("KEY", binding)
        )
        worker:signal "HUP"
        eventually(function()
          return redis("SISMEMBER", app.name .. ":heard", binding) == 1
        end)
      end
      deploy("first", "one")
      send "kept"
      assert.same({ 1, 0 }, { amqp:depth(app.name .. ".work") })

      deploy("second", "two")
      local ticks = redis("GET", app.name .. ":first")
      eventually(function()
        return not amqp:publish(app.name, "one", "{}") and tonumber(redis("GET", app.name .. ":second")) > 5
      end, "the old binding to go")
      assert.equal(ticks, redis("GET", app.name .. ":first"))

      app:write("app.lua", app_text())
      worker:signal "HUP"
      await_ends "kept v1 1"
    end
  )

  it("frees old generations with their timers and tasks", function()
    app:write("app.lua", [[
      local moonpost = require "moonpost"
      local state = moonpost.state
      state.alive = state.alive or setmetatable({}, { __mode = "k" })
      state.alive[_ENV], state.loads = true, (state.loads or 0) + 1
      local load = state.loads
      moonpost.spawn(function() moonpost.sleep "1h" return _ENV end)
      moonpost.timer.every("20ms", function()
        collectgarbage()
        local count = 0
        for _ in pairs(state.alive) do count = count + 1 end
        moonpost.redis.call("SET", "$APP:alive", ("%d of %d"):format(count, load))
      end)
    ]] .. app_text 'timers = { idle = { every = "1h", handler = function() return _ENV end } }')
    local worker = app:start()
    for generation = 2, 5 do
      assert(support.amqp():publish(app.name, "job", "{}"))
      worker:signal "HUP"
      worker:await("reloaded generation=" .. generation)
    end
    eventually(function()
      assert.equal("1 of 5", redis("GET", app.name .. ":alive"))
    end)
  end)

  it("with --test keeps the old code if the specs fail, and works on while they run", function()
    app:start()
    app:write("handlers/work.lua", handler "v2")
    app:write(
      "spec/gate_spec.lua",
      [[
      it("is told the verdict", function()
        io.open("testing", "w"):close()
        local verdict = require("spec.wait")()
        assert.equal("pass", verdict)
      end)]]
    )
    app:write(
      "spec/wait.lua",
      [[return function()
      for _ = 1, 3000 do
        local file <close> = io.open "verdict"
        local verdict = file and file:read()
        if verdict then return verdict end
        require("moonpost.async.task").sleep(0.01)
      end
    end]]
    )
    local asking = app:spawn("reload", "--test")
    eventually(function()
      assert(io.open(app.folder .. "/testing")):close()
    end)
    send "a"
    await_ends "a v1 1"
    app:write("verdict", "fail")
    assert.equal(1, asking:wait())
    assert.matches("keeps generation 1:\n  the specs failed:.*is told the verdict", asking:output())

    app:write("verdict", "pass")
    assert.matches("took generation 2", app:ok("reload", "--test").stdout)
  end)

  it("done 100 times under load, with every fourth broken, loses nothing and commits nothing twice", function()
    local function counting(version)
      return ([[
        local moonpost = require "moonpost"
        return function(msg)
          moonpost.sleep(msg.data.n %% 20 .. "ms")
          msg:write("HINCRBY", "$APP:commits", msg.id, 1)
          msg:write("SADD", "$APP:versions", %d)
        end]]):format(version)
    end
    app:write("handlers/work.lua", counting(0))
    local workers = { app:start(), app:start() }
    local sender = app:spawn(
      "exec",
      app:script [[
      local sent, deadline = 0, moonpost.clock() + 120
      repeat
        for _ = 1, 10 do
          sent = sent + 1
          moonpost.send("job", { n = sent }, { id = sent })
        end
        moonpost.sleep "5ms"
      until moonpost.redis.call("GET", "$APP:enough") or moonpost.clock() > deadline
      print(sent)]]
    )
    local broken = { "return function(", 'error "boom"', "return 42" }
    for round = 1, 100 do
      local committed = redis("HLEN", app.name .. ":commits")
      app:write("handlers/work.lua", round % 4 == 0 and broken[round % 3 + 1] or counting(round))
      -- A change of the prefetch makes each worker subscribe anew.
      app:write("app.lua", (app_text():gsub("handler =", ("concurrency = %d, %%0"):format(20 + round // 10))))
      for _, worker in ipairs(workers) do
        worker:signal "HUP"
      end
      eventually(function()
        for _, worker in ipairs(workers) do
          assert.equal(round, select(2, worker:log():gsub(" reload", "")))
        end
        return redis("HLEN", app.name .. ":commits") > committed
      end)
    end
    redis("SET", app.name .. ":enough", 1)
    assert.equal(0, sender:wait())
    eventually(function()
      assert.equal(tonumber(sender:output()), redis("HLEN", app.name .. ":commits"))
    end)
    for _, worker in ipairs(workers) do
      assert.equal(0, worker:stop())
      assert.equal(75, select(2, worker:log():gsub(" reloaded", "")))
    end
    for _, commits in ipairs(redis("HVALS", app.name .. ":commits")) do
      assert.equal("1", commits)
    end
    assert.is_true(redis("SCARD", app.name .. ":versions") > 10)
    assert.equal(0, (support.amqp():depth(app.name .. ".work")))
  end)
end)
