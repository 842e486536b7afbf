-- Messages that wait, as an operator meets them on real servers: by command, over HTTP, and in the browser.

local admin = require "spec.support.admin"
local browse = require "spec.e2e.dashboard.browse"
local json = require("moonpost.native").json
local support = require "spec.support"

local APP = [[
local redis = require("moonpost").redis.call
return {
  name = "$APP",
  partitions = 2,
  routes = { order = { exchange = "$APP" }, paid = { exchange = "$APP" } },
  consumers = {
    checkout = {
      exchange = "$APP", bind = "order",
      awaits = { paid = { exchange = "$APP", bind = "paid" } },
      handler = function(msg)
        msg:step("reserve", function() return { shelf = 7 } end, {
          undo = function() redis("SADD", "$APP:released", msg.id) end,
        })
        msg:wait("payment", { event = "paid", key = msg.id, timeout = "30m" })
        msg:sleep("settle in", "3d")
        msg:reject "nothing to ship"
      end,
    },
  },
}
]]

-- Each of these orders waits for payment, but "paid-1", which is past that.
local function start(ids, env)
  env.MOONPOST_ADMIN = "127.0.0.1:0"
  local app, lines = support.app({ ["app.lua"] = APP }, env), {}
  local worker = app:start()
  for index, id in ipairs(ids) do
    lines[index] = json.encode { id = id }
  end
  app:ok("send", "order", "--id-field", "id", { input = table.concat(lines, "\n") })
  app:ok("send", "paid", "{}", "--id", "receipt-1", "--key", "paid-1")
  support.eventually(function()
    local all = app:json("waiting", "list", "--json")
    return #all == #ids and app:json("waiting", "list", "--wait", "settle in", "--json")[1]
  end, "every order to wait")
  return app, worker
end

local function await_released(app, ids)
  local call = support.redis()
  support.eventually(function()
    local released = call("SMEMBERS", app.name .. ":released")
    table.sort(released)
    assert.same(ids, released)
  end, "the undos")
end

describe("messages that wait", function()
  it("are listed, shown, woken, cancelled and undone by command and over HTTP", function()
    local tokens = { MOONPOST_ADMIN_TOKEN = "all", MOONPOST_ADMIN_READ_TOKEN = "read" }
    local app, worker = start({ "paid-1", "a", "b", "c" }, tokens)
    local url = worker:await "the dashboard is at (http://[^/]+)/"
    local function call(token, method, path)
      return admin.http(method, url .. path, method == "POST" and "" or nil, { "Authorization: Bearer " .. token })
    end

    local listed = app:ok("waiting", "list", "--event", "paid", "--key", "a").stdout
    assert.matches("^ID .*\na +checkout +payment +paid +a +[%d: -]+%ds +29m\n$", listed)
    assert.matches(
      'paid "receipt%-1" came.*sleep "settle in".*{"id":"paid%-1"}',
      app:ok("waiting", "show", "paid-1").stdout
    )
    assert.matches('waiting at "payment".*step "reserve": done, with an undo', app:ok("trace", "a").stdout)
    assert.matches("working; 4 waiting.*3 for paid, 1 asleep", app:ok("status").stdout)
    assert.equal(0, app:json("waiting", "wake", "--all", "--older-than", "1h", "--json").woken)
    assert.equal(4, app:json("waiting", "cancel", "--all", "--dry-run", "--json").cancelled)
    assert.same({ 1, 2 }, { app:run("waiting", "wake", "a", "nobody").status, app:run("waiting", "cancel").status })

    local _, metrics = call("read", "GET", "/metrics")
    assert.matches('moonpost_waiting_for_event{[^}]*event="paid"} 3\n', metrics)
    local _, page = call("read", "GET", "/api/waiting?key=a")
    local path = "/api/waiting/" .. page.waiting[1].ref
    assert.equal("reserve", select(2, call("read", "GET", path)).journal[1].name)
    for _, refusal in ipairs {
      { 403, "read", "POST", path .. "/wake" },
      { 409, "all", "POST", path .. "/cancel?version=00" },
      { 404, "all", "POST", "/api/waiting/nonsense/wake" },
      { 400, "read", "GET", "/api/waiting?cursor=nonsense" },
      { 400, "read", "GET", "/api/waiting?older_than=long" },
    } do
      assert.equal(refusal[1], (call(table.unpack(refusal, 2))), refusal[4])
    end
    assert.equal(202, (call("all", "POST", path .. "/undo?version=" .. page.waiting[1].version)))

    app:ok("waiting", "cancel", "b", "--undo")
    app:ok("waiting", "cancel", "c")
    app:ok("waiting", "wake", "paid-1")
    support.eventually(function()
      assert.matches("an operator woke it", app:ok("failed", "show", "paid-1").stdout)
    end, "the failure")
    app:ok("failed", "undo", "paid-1")
    await_released(app, { "a", "b", "paid-1" })
    assert.equal("No waiting messages.\n", app:ok("waiting", "list").stdout)
  end)

  it("have a view and a time line in the dashboard", function()
    local app, worker = start({ "paid-1", "to-undo", "to-cancel", "<b>3" }, {})
    browse("waiting", app, { worker }, {})
    await_released(app, { "paid-1", "to-undo" })
  end)
end)
