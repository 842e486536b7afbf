-- Webhooks on a real worker, and the narrower tokens of its admin side.

local admin = require "spec.support.admin"
local crypto = require("moonpost").crypto
local json = require("moonpost.native").json
local support = require "spec.support"

local SECRET = "a secret of the provider"
local APP = [[
local moonpost = require "moonpost"
local crypto, secret = moonpost.crypto, moonpost.secret "PAY_SECRET"
return {
  name = "$APP",
  routes = { paid = { exchange = "$APP" } },
  webhooks = {
    pay = {
      route = "paid", max_size = "1MiB",
      verify = function(request)
        local mac = crypto.hex(crypto.hmac("sha256", secret, request.body))
        return crypto.equal(mac, request.headers["x-signature"]:lower()) and request.headers["x-id"]
      end,
    },
  },
  consumers = {
    book = {
      exchange = "$APP", bind = "paid",
      handler = function(msg)
        moonpost.redis.call("RPUSH", "$APP:" .. msg.id, crypto.hex(crypto.digest("sha256", msg.body)))
      end,
    },
  },
}
]]

describe("a worker with webhooks", function()
  local app, worker, hooks, side

  setup(function()
    app = support.app(APP, {
      PAY_SECRET = SECRET,
      MOONPOST_WEBHOOKS = "127.0.0.1:0",
      MOONPOST_ADMIN = "127.0.0.1:0",
      MOONPOST_ADMIN_TOKEN = "all",
      MOONPOST_ADMIN_READ_TOKEN = "read",
      MOONPOST_ADMIN_SEND_TOKEN = "send",
    })
    worker = app:start("--log-level", "debug")
    hooks = worker:await "webhooks are taken at (http://[^/]+)/"
    side = worker:await "the dashboard is at (http://[^/]+)/"
  end)

  local function call(token, method, path, body)
    return admin.http(method, side .. path, body, { "Authorization: Bearer " .. token })
  end

  local function book()
    return select(2, call("read", "GET", "/api/overview")).consumers[1]
  end

  it("hands a signed webhook to its handler once, byte for byte", function()
    local body = '{ "zoë":\r\n1 }\0\xFF'
    local headers = { "X-Id: event-1", "X-Signature: " .. crypto.hex(crypto.hmac("sha256", SECRET, body)) }
    assert.equal(401, (admin.http("POST", hooks .. "/pay", body .. " ", headers)))
    for _ = 1, 2 do
      local status, answer = admin.http("POST", hooks .. "/pay", body, headers)
      assert.same({ 202, "event-1" }, { status, answer.id })
    end
    support.eventually(function()
      return book().duplicate == 1
    end)
    local digest = crypto.hex(crypto.digest("sha256", body))
    assert.same({ digest }, support.redis()("LRANGE", app.name .. ":event-1", 0, -1))
    assert.matches('webhook="pay",outcome="accepted"} 2\n', select(2, call("read", "GET", "/metrics")), 1, true)
  end)

  it("serves none of the admin side's routes to the internet", function()
    for _, path in ipairs { "/", "/healthz", "/metrics", "/api/overview", "/api/send/paid", "/pay/" } do
      for _, method in ipairs { "GET", "POST" } do
        assert.equal(404, (admin.http(method, hooks .. path, nil, { "Authorization: Bearer all" })))
      end
    end
    assert.equal(405, (admin.http("GET", hooks .. "/pay")))
    assert.equal(404, (call("all", "POST", "/pay", "{}")))
  end)

  it("goes on under a load of forged, oversized and stalled requests", function()
    local before = book().done
    local result = support.run { "python3", "-I", "spec/e2e/webhooks.py", hooks:match "%d+$", SECRET, "50" }
    local seen = assert(json.decode(result.stdout), result.stderr)
    assert.same({ ["202"] = 50 }, seen.signed)
    for kind, status in pairs { forged = "401", unsigned = "401", oversized = "413" } do
      assert.is_number(seen[kind][status])
    end
    assert.is_nil(seen.chunked["401"])
    support.eventually(function()
      return book().done == before + 50
    end)
    assert.matches("verify failed: app.lua:%d+: attempt to index a nil value", worker:log())
    assert.not_matches(SECRET, worker:log())
    assert.not_matches("f0f0f0f0", worker:log())
  end)

  it("lets each narrower token do its own job and no other", function()
    for request, statuses in pairs {
      [{ "GET", "/metrics" }] = { all = 200, read = 200, send = 403, other = 401 },
      [{ "GET", "/api/failures" }] = { all = 200, read = 200, send = 403 },
      [{ "POST", "/api/send/paid", "{}" }] = { all = 202, read = 403, send = 202, other = 401 },
      [{ "POST", "/api/jobs", '{"action": "discard", "all": true}' }] = { all = 202, read = 403, send = 403 },
      [{ "DELETE", "/api/delayed?route=paid&id=1" }] = { all = 404, read = 403, send = 403 },
    } do
      for token, status in pairs(statuses) do
        assert.equal(status, (call(token, table.unpack(request))), token .. " at " .. request[2])
      end
    end
    local result = app:run("run", { env = { MOONPOST_ADMIN_READ_TOKEN = "all" } })
    assert.matches("MOONPOST_ADMIN_READ_TOKEN is the same as", result.stderr)
  end)

  it("shows in status and doctor, and needs its secret to run but not to be looked at", function()
    local bare = { env = { PAY_SECRET = false } }
    assert.matches("the secret PAY_SECRET is missing", app:run("run", bare).stderr)
    assert.matches("WEBHOOK +ACCEPTED.*\npay +%d+", app:ok("status", bare).stdout)
    assert.matches("webhook pay has a worker that listens", app:run("doctor").stdout)
    assert.equal(0, worker:stop())
    assert.matches("webhook pay has no worker that listens", app:run("doctor").stdout)
  end)
end)
