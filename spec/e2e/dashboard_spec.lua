-- The dashboard in headless Chromium, against a real worker. What the operator does is in dashboard.mjs.

local admin = require "spec.support.admin"
local support = require "spec.support"

local BROWSER_SECONDS = 180

local function operator(shop, story)
  local options = { env = { TOKEN = shop.app.env.MOONPOST_ADMIN_TOKEN } }
  return support.start({ "node", "spec/e2e/dashboard.mjs", story, shop.url }, options)
end

describe("the dashboard", function()
  it("lets an operator sign in, read failures as text, and replay, discard, cancel and pause", function()
    local shop = admin.shop { MOONPOST_ADMIN_TOKEN = "open-sesame" }
    shop:orders("bank-", 120, "bank")
    shop:orders("odd-", 3, "<img src=x> is no <b>address</b>")
    shop:orders("unsure-", 1, "unsure")
    shop:orders("later-", 2, nil, "--delay", "1h")
    local markup = '{"note":"</pre><i>x</i>","big":1234567890123456789}'
    shop:call("POST", "/api/send/raw?header=<u>=<s>", markup, { shop.login, "Idempotency-Key: <a>#1/2" })
    shop:call("POST", "/api/send/raw", "\xFF\0<b>", { shop.login, "Idempotency-Key: binary" })
    shop:await_failures(126)
    shop.app:write("mended.lua", "return true")

    assert.equal(0, operator(shop, "triage"):wait(BROWSER_SECONDS))

    shop:await_failures(121, "success")
    local seen = shop:get "/api/overview"
    assert.same({ 3, 1 }, { seen.failed.failed, seen.outbox.delayed })
    assert.equal("paused", seen.consumers[1].waiting)
    assert.equal("1", support.redis()("GET", shop.app.name .. ":charges"))
  end)

  it("says when a server is away, when it is back, and when the worker is gone", function()
    local redis = support.proxy(support.servers.redis_url())
    local shop = admin.shop { MOONPOST_REDIS_URL = redis.url }
    local browser = operator(shop, "outage")
    browser:await("saw it working", BROWSER_SECONDS)
    redis:cut()
    browser:await("saw it away", BROWSER_SECONDS)
    redis:restore()
    browser:await("saw it back", BROWSER_SECONDS)
    assert.equal(0, shop.worker:stop())
    assert.equal(0, browser:wait(BROWSER_SECONDS))
  end)
end)
