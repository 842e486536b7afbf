-- The HTTP side of a real worker: health, metrics, sending, the JSON API, and who may use them.

local admin = require "spec.support.admin"
local native = require "moonpost.native"
local support = require "spec.support"

local eventually = support.eventually

local function holds(text, part)
  assert.truthy(text:find(part, 1, true), ("%q is not in %q"):format(part, text))
end

local function refused(status, part, got, body)
  assert.equal(status, got)
  holds(body.error.message, part)
end

describe("the HTTP side", function()
  describe("of an open worker", function()
    local shop
    setup(function()
      shop = admin.shop()
    end)

    -- The archive rejects everything, so its failure record shows the message as it arrived.
    local function arrived(body, headers, query)
      local status, answer = shop:call("POST", "/api/send/raw" .. (query or ""), body, headers)
      assert.equal(202, status)
      local path = "/api/failures/"
        .. eventually(function()
          return shop:get("/api/failures?q=" .. native.url_encode(answer.id)).failures[1].ref
        end)
      return shop:get(path), shop:get(path .. "/body")
    end

    it("takes a send from plain curl, under its idempotency key, and handles it once", function()
      local curl =
        { "curl", "-sq", "--noproxy", "*", "-w", "%{http_code}", "-H", "Idempotency-Key: order 42", "-d", "{}" }
      curl[#curl + 1] = shop.url .. "/api/send/order.created"
      for _ = 1, 2 do
        assert.equal('{"id":"order 42"}\n202', support.run(curl).stdout)
      end
      eventually(function()
        local billing = shop:get("/api/overview").consumers[2]
        assert.same({ 1, 1 }, { billing.done, billing.duplicate })
      end)
      assert.equal("done", shop:get("/api/trace?id=order+42").consumers[1].status)
    end)

    it("keeps a body's bytes, its type and its headers", function()
      local written = '{ "b": 1.50,\r\n "a": 12345678901234567 }\n'
      local failure, body = arrived(written, {}, "?wait=confirm&header=tenant=a%26b")
      assert.same(
        { written, "application/json", { tenant = "a&b" } },
        { body, failure.properties.content_type, failure.headers }
      )

      local bytes = ("\0\xFF\r\n"):rep(25000)
      failure, body =
        arrived(bytes, { "Content-Type: image/png", "Transfer-Encoding: chunked", "Expect: 100-continue" })
      assert.is_true(body == bytes)
      assert.same({ "image/png", #bytes }, { failure.properties.content_type, failure.body_size })
      assert.equal(native.base64(bytes:sub(1, 65536)), failure.body_base64)

      assert.equal(("€"):rep(21845), arrived(("€"):rep(30000)).body)
    end)

    it("says what is wrong with a request", function()
      local large = ("x"):rep(100001)
      refused(404, 'did you mean "order.created"', shop:call("POST", "/api/send/order.craeted", "{}"))
      refused(400, "not JSON", shop:call("POST", "/api/send/raw", '{"a":'))
      refused(400, "no data", shop:call("POST", "/api/send/raw", ""))
      refused(400, 'did you mean "delay"', shop:call("POST", "/api/send/raw?dealy=1h", "{}"))
      refused(400, "limits.id", shop:call("POST", "/api/send/raw", "{}", { "Idempotency-Key: " .. ("k"):rep(256) }))
      refused(413, "limits.body", shop:call("POST", "/api/send/raw", large))
      refused(413, "limits.body", shop:call("POST", "/api/send/raw", large, { "Transfer-Encoding: chunked" }))
      refused(405, "takes POST", shop:call("GET", "/api/send/raw"))
      refused(404, "nothing is served", shop:call("GET", "/page/..%2Finit.lua"))
      refused(404, "no failure record", shop:call("GET", "/api/failures/%FF%00"))
      refused(400, "limit", shop:call("GET", "/api/failures?limit=0"))
      refused(400, "out of range", shop:call("GET", "/api/failures?cursor=99999999999999999999"))
      refused(400, "cursor", shop:call("GET", "/api/delayed?cursor=x"))
      refused(400, "say which records", shop:call("POST", "/api/jobs", { action = "discard" }))
      refused(400, "say which records", shop:call("POST", "/api/jobs", { action = "discard", q = "" }))
      refused(400, "unknown field", shop:call("POST", "/api/jobs", { action = "discard", all = true, caus = "00" }))
      refused(404, "unknown consumer", shop:call("POST", "/api/consumers/nobody/pause"))
    end)

    it("serves no other site's page, nor a name that was pointed at it", function()
      local sent = shop:get("/api/overview").sent
      for _, header in ipairs {
        "Origin: https://other.test",
        "Origin: null",
        "Origin: http://127.0.0.1:1",
        "Sec-Fetch-Site: cross-site",
        "Sec-Fetch-Site: same-site",
        "Host: other.test",
        "Host: 127.0.0.1.other.test:80",
      } do
        assert.equal(403, (shop:call("POST", "/api/send/raw", "{}", { header })), header)
        assert.equal(403, (shop:call("GET", "/api/failures", nil, { header })), header)
        assert.equal(403, (shop:call("GET", "/metrics", nil, { header })), header)
      end
      assert.equal(sent, shop:get("/api/overview").sent)
      assert.equal(
        200,
        (shop:call("GET", "/api/overview", nil, { "Origin: " .. shop.url, "Sec-Fetch-Site: same-origin" }))
      )
      holds(select(3, shop:call("GET", "/"))["content-security-policy"], "frame-ancestors 'none'")
    end)

    it("pages through delayed sends by their time, while some are cancelled", function()
      local due, expected, seen, cursor = os.time() + 3600, {}, {}, nil
      for number = 1, 24 do
        local path = "/api/send/raw?at=" .. due + number // 10
        assert.equal(202, (shop:call("POST", path, "{}", { "Idempotency-Key: a/b&" .. number })))
        expected["a/b&" .. number] = due + number // 10
      end
      repeat
        local page = shop:get("/api/delayed?limit=4" .. (cursor and "&cursor=" .. cursor or ""))
        assert.is_true(#page.delayed <= 4)
        for index, send in ipairs(page.delayed) do
          assert.is_true(not seen[send.id] and send.due_at >= due)
          seen[send.id], due = send.due_at, send.due_at
          if index == 4 then
            assert.equal(200, (shop:call("DELETE", "/" .. send.cancel)))
            refused(404, "no delayed send", shop:call("DELETE", "/" .. send.cancel))
          end
        end
        cursor = page.cursor
      until not cursor
      assert.same(expected, seen)
      assert.equal(18, shop:get("/api/overview").outbox.delayed)
    end)

    it("has metrics that promtool accepts, and every one that the example alerts name", function()
      assert.equal(200, (shop:call("POST", "/api/consumers/archive/pause")))
      shop:call("POST", "/api/send/raw?wait=confirm", "{}")
      local labels = ('{app="%s",consumer="archive",'):format(shop.app.name)
      local metrics = eventually(function()
        local written = shop:get "/metrics"
        holds(written, "moonpost_queue_depth" .. labels .. 'state="ready"} 1\n')
        return written
      end)
      holds(metrics, "moonpost_consumer_waiting" .. labels .. 'reason="paused"} 1\n')
      local checked = support.run({ "promtool", "check", "metrics" }, { input = metrics })
      assert.same({ 0, "" }, { checked.status, checked.stderr })
      assert.equal(0, support.run({ "promtool", "check", "rules", "examples/alerts.yml" }).status)
      for name in support.read("examples/alerts.yml"):gmatch "moonpost_[%l_]+" do
        holds(metrics, "\n" .. name .. "{")
      end
      for name in metrics:gmatch "# TYPE moonpost_(%S+)" do
        holds(support.read "docs/admin.md", "`" .. name .. "`")
      end
      shop:call("POST", "/api/consumers/archive/resume")
      eventually(function()
        holds(shop:get "/metrics", "moonpost_queue_depth" .. labels .. 'state="ready"} 0\n')
      end)
    end)

    it("will not start on a port that is taken, beyond loopback without a token, or on a bad address", function()
      for address, part in pairs {
        [shop.url:sub(8)] = "already in use",
        ["0.0.0.0:0"] = "set MOONPOST_ADMIN_TOKEN",
        ["[::]:0"] = "set MOONPOST_ADMIN_TOKEN",
        ["8479"] = "is not host:port",
      } do
        local result = shop.app:run("run", { env = { MOONPOST_ADMIN = address } })
        assert.equal(1, result.status)
        holds(result.stderr, part)
      end
    end)

    it("is on under `moonpost dev`, on a port of its own for each, and off under a plain `run`", function()
      local unset, urls = { env = { MOONPOST_ADMIN = false } }, {}
      for index = 1, 2 do
        urls[index] = shop.app:spawn("dev", unset):await "the dashboard is at (http://127%.0%.0%.1:%d+/)"
        assert.equal(200, (admin.http("GET", urls[index] .. "healthz")))
      end
      assert.are_not.equal(urls[1], urls[2])
      assert.is_nil(shop.app:start(unset):log():find "dashboard")
    end)
  end)

  it("groups, searches, replays and discards failures, for those who have the token", function()
    local shop = admin.shop { MOONPOST_ADMIN = "localhost:0", MOONPOST_ADMIN_TOKEN = "open sesame" }
    for _, headers in ipairs { {}, { "Authorization: Bearer open" }, { "Authorization: open sesame" } } do
      assert.equal(401, (shop:call("GET", "/metrics", nil, headers)))
      assert.equal(401, (shop:call("POST", "/api/send/raw", "{}", headers)))
      assert.equal(200, (shop:call("GET", "/healthz", nil, headers)))
      assert.equal(200, (shop:call("GET", "/readyz", nil, headers)))
    end
    shop:orders("bank-", 530, "bank")
    shop:orders("odd-", 3, "no address")
    shop:orders("unsure-", 1, "unsure")
    shop:await_failures(534)
    local metrics, labels = shop:get "/metrics", ('{app="%s",consumer="billing"'):format(shop.app.name)
    holds(metrics, "moonpost_messages_total" .. labels .. ',outcome="retried"} 530\n')
    holds(metrics, "moonpost_handler_duration_seconds_bucket" .. labels .. ',le="+Inf"} 1064\n')

    local bank, odd, unsure = table.unpack(shop:get("/api/causes").causes)
    assert.same({ 530, 3, 1 }, { bank.count, odd.count, unsure.count })
    assert.equal(1, shop:get("/api/causes?q=ADDRESS").total)
    local ids, cursor = {}, nil
    repeat
      local page = shop:get("/api/failures?limit=5&q=bank-2" .. (cursor and "&cursor=" .. cursor or ""))
      for _, record in ipairs(page.failures) do
        ids[#ids + 1] = record.id
      end
      cursor = page.cursor
    until not cursor
    assert.same({ 1 + 10 + 100, "bank-2" }, { #ids, ids[1] })

    assert.equal(1, shop:job({ action = "replay", consumer = "billing", q = "ODD-2" }).done)
    shop:await_failures(534)
    odd = shop:get("/api/causes?q=address").causes[1]

    shop:orders("late-", 1, "no address")
    shop:await_failures(535)
    assert.equal(3, shop:job({ action = "discard", cause = odd.cause, before = odd.last_at }).done)
    assert.equal("late-1", shop:get("/api/failures?cause=" .. odd.cause).failures[1].id)

    local job = shop:job { action = "replay", cause = unsure.cause }
    assert.same({ 0, 1 }, { job.done, job.refused })
    holds(job.refusals[1].error, "uncertain")
    local ref = job.refusals[1].ref
    job = shop:job { action = "replay", refs = { ref, ref, "nonsense" }, step = "happened" }
    assert.same({ 2, 1, 1 }, { job.total, job.done, job.refused })

    shop.app:write("mended.lua", "return true")
    assert.equal(2, select(2, shop:call("POST", "/api/reload")).workers[1].generation)
    job = shop:job { action = "replay", cause = bank.cause }
    assert.same({ "finished", 530, 530 }, { job.state, job.total, job.done })
    shop:await_failures(531, "success")
    assert.equal("1", support.redis()("GET", shop.app.name .. ":charges"))
    assert.equal(0, shop.worker:stop())
  end)

  it("tells causes apart by a status, and not by an id that looks like one", function()
    local shop = admin.shop()
    for _, trouble in ipairs {
      "HTTP POST to https://bank.test: status 503 for order 404",
      "HTTP POST to https://bank.test: status 503 for order 77",
      "HTTP POST to https://bank.test: status 429 for order 77",
      "SMTP server mail.test: refused: 550 no such user",
      "stock: 404 are missing",
    } do
      shop:call("POST", "/api/send/order.created", { trouble = trouble })
    end
    shop:await_failures(5)
    local counts = {}
    for _, group in ipairs(shop:get("/api/causes").causes) do
      counts[group.error:match "rejected: (.*)"] = group.count
    end
    assert.same({
      ["HTTP POST to bank.test: status 503 for order #"] = 2,
      ["HTTP POST to bank.test: status 429 for order #"] = 1,
      ["SMTP server mail.test: refused: 550 no such user"] = 1,
      ["stock: # are missing"] = 1,
    }, counts)
  end)

  it("answers while the servers are away, and says which", function()
    local broker, redis = support.proxy(support.servers.amqp_url()), support.proxy(support.servers.redis_url())
    broker:cut()
    redis:cut()
    local shop = admin.shop({ MOONPOST_AMQP_URL = broker.url, MOONPOST_REDIS_URL = redis.url }, true)
    -- A request that comes before the worker has noticed would wait for Redis.
    shop.worker:await "link=ledger"
    assert.equal("ok\n", shop:get "/healthz")
    assert.equal(503, (shop:call("GET", "/readyz")))
    refused(503, "Redis", shop:call("GET", "/api/trace?id=1"))
    local metrics = shop:get "/metrics"
    holds(metrics, 'link="ledger"} 0\n')
    assert.is_nil(metrics:find "moonpost_failures_unresolved")

    redis:restore()
    assert.equal(202, (shop:call("POST", "/api/send/order.created", "{}")))
    local seen = shop:get "/api/overview"
    assert.same({ false, true, 1 }, { seen.servers.rabbitmq.up, seen.servers.redis.up, seen.outbox.records })
    broker:restore()
    eventually(function()
      return shop:get "/readyz" and shop:get("/api/overview").consumers[2].done == 1
    end)

    broker:silence()
    assert.is_false(shop:get("/api/overview").servers.rabbitmq.up)
    broker:restore()
  end)
end)
