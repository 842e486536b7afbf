-- The dashboard's failures, searches and actions. What the operator does is in operator.mjs.

local admin = require "spec.support.admin"
local browse = require "spec.e2e.dashboard.browse"
local support = require "spec.support"

local EXTEND = [[
local moonpost = require "moonpost"
return function(app)
  local consumers = app.consumers
  app.shutdown, app.limits.body = "100ms", 3000000
  app.routes.line, app.routes.late = { exchange = "$APP" }, { exchange = "$APP" }
  app.webhooks = { pay = { route = "raw", verify = function() return false end } }
  consumers.feed = { exchange = "$APP", bind = "partner.#", handler = function() end }
  consumers.mirror = { exchange = "$APP", bind = "partner.*", handler = function() end }
  consumers.history = { exchange = "$APP", bind = "line", ordered = true, handler = function(msg)
    return msg.id ~= "line-1" or msg:reject "no such order"
  end }
  consumers.late = { exchange = "$APP", bind = "late", retry = { "1s" }, handler = function(msg)
    return moonpost.redis.call("EXISTS", "$APP:late") == 1 or msg:retry "1s"
  end }
  for attempt = 2, 60 do consumers.late.retry[attempt] = "1s" end
  return app
end
]]

local function seed(shop)
  local broker = support.amqp()
  for id, body in pairs {
    ["packed/csv"] = "item;price\ntea;10.50\n",
    ["packed-long"] = '{"price":10.50,"note":"' .. ("x"):rep(2300000) .. '"}',
  } do
    local packed = support.run({ "gzip" }, { input = body }).stdout
    assert(broker:publish(shop.app.name, "raw", packed, { message_id = id, content_encoding = "gzip" }))
  end
  shop:orders("bank-", 120, "bank")
  shop:orders("odd-", 3, "<img src=x> is no <b>Überweisung</b>")
  shop:orders("later-", 100, nil, "--delay", "1h")
  for id, send in pairs {
    ["unsure-1"] = { "order.created", { trouble = "unsure" } },
    ["unsure-2"] = { "order.created", { trouble = "refund" } },
    ["<a>#1/2"] = { "raw?header=<u>=<s>", '{"note":"</pre><i>x</i>","big":1234567890123456789}' },
    torn = { "raw", '{"price":10.50,"no', "Content-Type: text/plain" },
    binary = { "raw", "\xFF\0<b>" },
  } do
    shop:call("POST", "/api/send/" .. send[1], send[2], { shop.login, "Idempotency-Key: " .. id, send[3] })
  end
  shop:await_failures(130)
end

describe("the dashboard", function()
  it("keeps the place, follows changes, and does what its dialogs say", function()
    local env = { MOONPOST_WEBHOOKS = "127.0.0.1:0", MOONPOST_ADMIN_TOKEN = "open-sesame" }
    local shop = admin.shop(env, false, EXTEND)
    local app, second, call = shop.app, shop.app:start(), support.redis(support.servers.redis_url())
    seed(shop)

    browse("operator", app, { shop.worker, second }, {
      ["break the code"] = function()
        app:write("mended.lua", "return (")
      end,
      ["mend the code"] = function()
        app:write("mended.lua", "return true")
      end,
      ["signal a reload"] = function()
        shop.worker:signal "HUP"
        second:signal "HUP"
      end,
      ["start a canary"] = function()
        app:write("mended.lua", "return 1")
        app:spawn("reload", "--canary", "10%")
      end,
      ["reload one worker"] = function()
        second:signal "HUP"
      end,
      ["freeze a worker"] = function()
        second:signal "STOP"
      end,
      ["thaw it"] = function()
        second:signal "CONT"
      end,
      ["let the late one pass"] = function()
        call("SET", app.name .. ":late", 1)
      end,
      ["have a partner publish"] = function()
        assert(support.amqp():publish(app.name, "partner.news", "{}", { message_id = "news-1" }))
      end,
      ["run the spec"] = function(downloads)
        app:write("spec/typo_spec.lua", support.read(downloads .. "/billing_typo_spec.lua"))
        local result = app:run "test"
        assert.equal(1, result.status)
        assert.matches("rejected: no such <b>town</b>", result.stdout)
      end,
    })

    local seen = shop:get "/api/overview"
    assert.same({ 21, 117, 99 }, { seen.failed.failed, seen.failed.success, seen.outbox.delayed })
    assert.equal("2", call("GET", app.name .. ":charges"))
  end)
end)
