local host = require "moonpost.host"
local moonpost = require "moonpost"
local shop = require "spec.kit.shop"
local support = require "spec.support"
local testing = require "moonpost.testing"

local function nothing() end

local function raises(pattern, fn, ...)
  local ok, err = pcall(fn, ...)
  assert.is_false(ok)
  assert.matches(pattern, tostring(err))
end

local APP = {
  ["app.lua"] = [[
    return {
      name = "shop",
      routes = { ["order.created"] = { exchange = "orders" } },
      consumers = { email = { exchange = "orders", bind = "order.created", handler = require "handlers.email" } },
    }]],
  ["handlers/email.lua"] = [[
    local moonpost = require "moonpost"
    local HOOK = os.getenv "HOOK" or "https://hook.test/"
    return function(msg)
      msg:step("mail", function()
        return moonpost.mail.send { to = msg.data.email, subject = "Thank you", text = os.date "!%Y" }
      end)
      moonpost.http.post(HOOK, { json = msg.data })
    end]],
  ["spec/email_spec.lua"] = [[
    local testing = require "moonpost.testing"
    it("mails once although the webhook fails at first", function()
      local t = testing.start { app = "app.lua" }
      finally(function() t:stop() end)
      t.http:stub("POST", "https://hook.test/", { status = 503 }, { status = 200 })
      local id = t:send("order.created", { id = 1, email = "a@example.org" })
      t:advance("24h")
      assert.equal(1, #t.mail.sent)
      assert.equal(2, #t.http.requests)
      assert.equal("done", t:outcome("email", id).status)
    end)]],
}

describe("the test kit", function()
  describe("in an app's folder", function()
    local function run_both(folder)
      local system = host.system
      -- A sanitized native.so loads only into a program that has the sanitizer's runtime.
      local env = {
        LUA_PATH_5_4 = ("%s/?.lua;%s/?/init.lua;;"):format(system.scripts, system.scripts),
        LUA_CPATH_5_4 = system.libraries .. "/?.so;;",
        LD_PRELOAD = support.asan,
      }
      local stock = support.run({ "lua5.4", "/usr/bin/busted" }, { cwd = folder, env = env })
      return support.run({ system.executable, "test" }, { cwd = folder }), stock
    end

    it("passes under `moonpost test` and under stock busted, until a handler is broken", function()
      local folder = support.folder(APP)
      for _, result in ipairs { run_both(folder) } do
        assert.equal(0, result.status, result.stdout .. result.stderr)
        assert.matches("1 success", result.stdout)
      end
      support.write(folder .. "/handlers/email.lua", "return function() error 'broken' end")
      for _, result in ipairs { run_both(folder) } do
        assert.equal(1, result.status)
        assert.matches("1 failure", result.stdout)
      end
    end)

    it("gives the app's files the environment and the clock of the spec", function()
      local app = support.folder(APP) .. "/app.lua"
      local t = shop.launch { app = app, env = { HOOK = "https://other.test/" }, time = 2000000000 }
      t.http:stub("POST", "https://other.test/")
      t:send("order.created", { email = "a@example.org" })
      t:drain()
      assert.same({ "2033", 1 }, { t.mail.sent[1].text, #t.http.requests })
    end)

    it("reloads a changed file, and keeps the old code and the state if it is broken", function()
      local folder = support.folder(APP)
      local t = shop.launch { app = folder .. "/app.lua", workers = 2 }
      t.state.kept = true
      support.write(folder .. "/handlers/email.lua", "return function(msg) msg:write('INCR', 'new') end")
      t:reload()
      support.write(folder .. "/handlers/email.lua", "return function(")
      raises("handlers/email.lua:1:", t.reload, t)
      t:send("order.created", {})
      t:send("order.created", {})
      t:drain()
      assert.same({ "2", true }, { t.redis:call("GET", "new"), t.state.kept })
    end)
  end)

  it("names what is wrong with an app, an option or an argument", function()
    raises("consumers.work.retry%[1%]", testing.start, { app = shop.app(nothing, { retry = { "30 sec" } }) })
    raises('did you mean "workers"', testing.start, { worker = 2 })
    raises("missing.lua", testing.start, { app = "missing.lua" })
    local t = shop.start(nothing)
    raises('unknown route "ordre"', t.send, t, "ordre", {})
    raises('did you mean "work"', t.outcome, t, "wrok", "1")
    raises('did you mean "work"', t.crash, t, { consumer = "wrok" })
    raises('try "5s"', t.advance, t, 5)
    raises('did you mean "redis"', t.down, t, "reddis")
    raises('no queue is bound to "lost"', t.publish, t, { exchange = "orders", routing_key = "lost" })
    raises('no message "7" of "work"', t.replay, t, "work", 7)
    t:stop()
    raises("has been stopped", t.drain, t)
  end)

  it("runs no handler before the spec asks, and moves no clock to drain", function()
    local t = shop.start(nothing)
    local before, id = t:time(), t:send("order", {})
    assert.same({ "pending", 0, 0 }, shop.outcome(t, id))
    t:drain()
    assert.same({ "done", 1, 1 }, shop.outcome(t, id))
    assert.equal(before, t:time())
  end)

  for name, case in pairs {
    HTTP = { "no stub for HTTP GET https://api.test/", "http", "get", "https://api.test/" },
    SQL = { "no stub for SQL SELECT 1", "sql", "query", "SELECT 1" },
    Redis = { "lacks the command XLEN", "redis", "call", "XLEN", "stream" },
  } do
    it(("fails a spec whose handler hides %s that the kit cannot answer"):format(name), function()
      local t = shop.start(function()
        pcall(moonpost[case[2]][case[3]], table.unpack(case, 4))
      end)
      t:send("order", {})
      raises(case[1], t.drain, t)
    end)
  end

  it("runs a function with the API, through its waits, and passes on its results and errors", function()
    local t = shop.start(nothing)
    local before = t:time()
    local results = table.pack(t:run(function()
      moonpost.state.seen = moonpost.spawn(moonpost.sleep, "1h"):join() or moonpost.time()
      return nil, moonpost.redis.call("INCR", "n")
    end))
    assert.same({ n = 2, [2] = 1 }, results)
    assert.near(before + 3600, t.state.seen, 0.001)
    local _, err = pcall(t.run, t, function()
      moonpost.redis.call("LLEN", "n")
    end)
    assert.equal("redis", err.code)
  end)

  it("shows what was sent and logged", function()
    local t = shop.start(function(msg)
      moonpost.log.info("packing", { order = msg.data.n })
      msg:send("done", { n = msg.data.n }, { id = "next", headers = { mark = 1 } })
    end)
    t:publish { exchange = "orders", routing_key = "order", data = { n = 5 } }
    t:drain()
    local sent, entry = t:sent "done", t.logs[#t.logs]
    assert.same({ 1, 0 }, { #sent, #t:sent "order" })
    assert.same(
      { "next", { n = 5 }, { mark = 1 }, "confirmed" },
      { sent[1].id, sent[1].data, sent[1].headers, sent[1].status }
    )
    assert.same({ "info", "packing", 5 }, { entry.level, entry.message, entry.order })
  end)

  it("remembers an outcome past the dedupe window, and tells two routing keys apart", function()
    local t = shop.start(function(msg)
      assert(msg.routing_key == "order.paid")
    end)
    t:publish { exchange = "orders", routing_key = "order.paid", id = "42" }
    t:advance "30d"
    assert.equal("done", t:outcome("work", 42).status)
    t:publish { exchange = "orders", routing_key = "order.created", id = "42" }
    t:drain()
    raises("give the routing key", t.outcome, t, "work", 42)
    assert.equal("retrying", t:outcome("work", 42, "order.created").status)
  end)

  it("repeats a run exactly for one seed", function()
    local function run(seed)
      local app = shop.app(function(msg)
        moonpost.sleep "7s"
        assert(msg.attempt > msg.data.n % 4)
      end)
      local t = shop.launch { app = app, seed = seed, workers = 3 }
      t:crash { consumer = "work", times = 2 }
      for n = 1, 12 do
        t:send("order", { n = n })
      end
      t:advance "1h"
      return t.logs
    end
    assert.same(run(5), run(5))
    assert.not_same(run(5), run(6))
  end)

  it("fails at the end if a crash that was ordered never came", function()
    local t = shop.start(nothing)
    t:crash { step = "chrage" }
    t:send("order", {})
    t:drain()
    raises('no worker reached step "chrage"', t.stop, t)
  end)

  it("reports a message that leads back to itself", function()
    local t = shop.start(function(msg)
      msg:send("order", {})
    end)
    t.world.max_turns = 200
    t:send("order", {})
    raises("leads back to itself", t.drain, t)
  end)

  describe("with other apps", function()
    local checked = { order = { exchange = "orders", delivery = "check", expect = { "shop.work", "crm.contacts" } } }

    it("starts one beside the first, with a Redis of its own", function()
      local t = shop.start(nothing, nil, { routes = checked })
      local function count(msg)
        msg:write("INCR", "contacts")
      end
      local contacts = { exchange = "orders", bind = "order", handler = count }
      local crm = shop.launch { app = { name = "crm", consumers = { contacts = contacts } }, beside = t }
      local id = t:send("order", {})
      t:advance "24h"
      assert.same({ "done", "1" }, { crm:outcome("contacts", id).status, crm.redis:call("GET", "contacts") })
      assert.is_nil(t.redis:call("GET", "contacts"))
      assert.same({ 1, {} }, { #t:sent "order", t:failed() })
    end)

    it("stands in for them on request, and otherwise lets their absence show", function()
      local routes = { order = checked.order, export = { exchange = "elsewhere" } }
      local t = shop.start(nothing, nil, { routes = routes })
      local function send_both()
        t:send("order", {})
        t:send("export", {})
        t:advance "24h"
      end
      send_both()
      assert.same({ "publish", "check" }, { t:failed()[1].stage, t:failed()[2].stage })
      t:stand_in "order"
      t:stand_in "export"
      send_both()
      local sent = t:sent "export"
      assert.same({ 2, 2, "returned", "confirmed" }, { #t:failed(), #sent, sent[1].status, sent[2].status })
    end)
  end)
end)
