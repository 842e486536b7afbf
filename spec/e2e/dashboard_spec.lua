-- The dashboard in headless Chromium, against two real workers behind a load balancer. What the operator does is in
-- dashboard.mjs, which also orders what happens to the app and its servers meanwhile.

local admin = require "spec.support.admin"
local support = require "spec.support"

local BROWSER_SECONDS = 240

local function seed(shop)
  shop:orders("bank-", 120, "bank")
  shop:orders("odd-", 3, "<img src=x> is no <b>address</b>")
  shop:orders("later-", 2, nil, "--delay", "1h")
  for id, send in pairs {
    ["unsure-1"] = { "order.created", { trouble = "unsure" } },
    ["unsure-2"] = { "order.created", { trouble = "refund" } },
    ["<a>#1/2"] = { "raw?header=<u>=<s>", '{"note":"</pre><i>x</i>","big":1234567890123456789}' },
    binary = { "raw", "\xFF\0<b>" },
  } do
    shop:call("POST", "/api/send/" .. send[1], send[2], { shop.login, "Idempotency-Key: " .. id })
  end
  shop:await_failures(127)
end

describe("the dashboard", function()
  it("tells an operator the truth, keeps the place, and does what its dialogs say", function()
    local redis_url = support.servers.redis().url
    local redis, broker = support.proxy(redis_url), support.proxy(support.servers.amqp_url())
    local shop = admin.shop {
      MOONPOST_ADMIN_TOKEN = "open-sesame",
      MOONPOST_REDIS_URL = redis.url,
      MOONPOST_AMQP_URL = broker.url,
    }
    local second, call = shop.app:start(), support.redis(redis_url)
    seed(shop)

    local function save(source)
      shop.app:write("mended.lua", source)
      shop.worker:signal "HUP"
      second:signal "HUP"
    end
    local ORDERS = {
      ["break the code"] = function()
        save "return ("
      end,
      ["mend the code"] = function()
        save "return true"
      end,
      ["fill Redis"] = function()
        call("CONFIG", "SET", "maxmemory", "1000")
      end,
      ["cut Redis"] = function()
        redis:cut()
      end,
      ["cut RabbitMQ"] = function()
        broker:cut()
      end,
      restore = function()
        call("CONFIG", "SET", "maxmemory", "0")
        redis:restore()
        broker:restore()
      end,
      stop = function()
        local seen = shop:get "/api/overview"
        assert.same({ 4, 116, 1 }, { seen.failed.failed, seen.failed.success, seen.outbox.delayed })
        assert.equal("2", call("GET", shop.app.name .. ":charges"))
        assert.same({ 0, 0 }, { shop.worker:stop(), second:stop() })
      end,
    }

    local argv = { "node", "spec/e2e/dashboard.mjs", shop.url, second:await "the dashboard is at (http://[^/]+)/" }
    local browser = support.start(argv, { env = { TOKEN = shop.app.env.MOONPOST_ADMIN_TOKEN } })
    for number = 1, math.huge do
      local order = browser:await(("order %d: ([^\n]+)\n"):format(number), BROWSER_SECONDS)
      ORDERS[order]()
      if order == "stop" then
        break
      end
    end
    assert.equal(0, browser:wait(BROWSER_SECONDS))
  end)
end)
