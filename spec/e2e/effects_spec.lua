local outside = require "spec.support.outside"
local support = require "spec.support"

describe("a handler with effects", function()
  local web, smtp
  before_each(function()
    web, smtp = outside.http(), outside.smtp()
  end)

  -- In the handler's source, `web` is the HTTP server's URL.
  local function new_app(handler, retry)
    local source = [[
      local moonpost, web = require "moonpost", %q
      return {
        name = "$APP",
        routes = { order = { exchange = "$APP" } },
        consumers = {
          work = {
            exchange = "$APP", bind = "order", retry = %s, lease = "1s",
            handler = function(msg) %s; msg:write("INCR", "$APP:done") end,
          },
        },
      }
    ]]
    return support.app(source:format(web.url, retry or '{ "50ms", "50ms" }', handler), { MOONPOST_SMTP_URL = smtp.url })
  end

  local function done(app)
    local redis = support.redis()
    support.eventually(function()
      return redis("GET", app.name .. ":done") == "1"
    end, "the commit")
  end

  local function failure(app)
    return support.eventually(function()
      return app:json("failed", "list", "--json")[1]
    end, "a failure")
  end

  it("sends one mail although a later step fails twice, and passes key and trace on", function()
    local app = new_app [[
      local sent = msg:step("mail", function()
        return moonpost.mail.send { to = msg.data.email, subject = "谢谢", html = "<p>" .. moonpost.html.escape "a<b" }
      end)
      msg:step("hook", function(key)
        local headers = { ["Idempotency-Key"] = key, ["X-Mail"] = sent.message_id }
        moonpost.http.post(web .. "/hook?status=500&times=2", { headers = headers })
      end)
    ]]
    app:start()
    local trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    support.amqp():publish(app.name, "order", '{"email":"ann@example.org"}', {
      message_id = "1",
      headers = { traceparent = trace },
    })
    done(app)

    local mails, calls = smtp:received(), web:received()
    assert.same({ 1, 3 }, { #mails, #calls })
    assert.same({ "谢谢", "<p>a&lt;b" }, { mails[1].headers.subject, mails[1].body.parts[1].text })
    for _, call in ipairs(calls) do
      local key = assert(calls[1].headers["idempotency-key"])
      assert.same({ key, trace }, { call.headers["idempotency-key"], call.headers.traceparent })
      assert.equal(mails[1].headers["message-id"], call.headers["x-mail"])
    end
  end)

  it("keeps the Message-ID when a step repeats, retries a busy mailbox, and rejects an unknown one", function()
    local app = new_app [[
      msg:step("mail", function()
        moonpost.mail.send { to = msg.data.email, text = "attempt " .. msg.attempt }
        assert(msg.attempt == 3, "not yet")
      end)
    ]]
    local worker = app:start()
    app:ok("send", "order", '{"email":"busy@example.org"}')
    done(app)
    local second, third = table.unpack(smtp:received())
    assert.same({ "attempt 2", "attempt 3" }, { second.body.parts[1].text, third.body.parts[1].text })
    assert.equal(second.headers["message-id"], third.headers["message-id"])

    app:ok("send", "order", '{"email":"550@example.org"}')
    assert.matches("refused the recipient 550@example.org", failure(app).error)
    assert.not_matches("attempt failed[^\n]*550@", worker:log())
  end)

  it("gives each mail of a step its own Message-ID, from whichever task", function()
    local app = new_app [[
      msg:step("mail", function()
        moonpost.mail.send { to = "ann@example.org", text = "a" }
        moonpost.spawn(moonpost.mail.send, { to = "ann@example.org", text = "b" }):join()
      end)
    ]]
    app:start()
    app:ok("send", "order", "{}")
    done(app)
    local first, second = table.unpack(smtp:received())
    assert.not_equal(first.headers["message-id"], second.headers["message-id"])
  end)

  it("waits as long as Retry-After says, in place of its own wait", function()
    local app = new_app('moonpost.http.get(web .. "/?status=429&header=Retry-After:1&times=1")', '{ "1h" }')
    app:start()
    app:ok("send", "order", "{}")
    done(app)
    assert.equal(2, #web:received())
  end)

  local ONCE = 'msg:step("charge", function() moonpost.http.post(web .. "/?times=1&fault=%s") end, { once = true })'

  it("is uncertain, with no second effect, when its worker is killed inside a once step", function()
    local app = new_app(ONCE:format "stall")
    local worker = app:start()
    app:ok("send", "order", "{}")
    support.eventually(function()
      return web:last()
    end)
    worker:kill()
    app:start()
    assert.equal("charge", failure(app).uncertain)
    assert.equal(1, #web:received())
  end)

  it("is uncertain when the connection of a once step breaks", function()
    local app = new_app(ONCE:format "close")
    app:start()
    app:ok("send", "order", "{}")
    assert.equal("charge", failure(app).uncertain)
    assert.equal(1, #web:received())
  end)

  it("does not repeat a once step that fails after its effect", function()
    local app = new_app [[
      msg:step("charge", function() return moonpost.http.post(web .. "/?body=not-json").data end, { once = true })
    ]]
    app:start()
    app:ok("send", "order", "{}")
    assert.equal("charge", failure(app).uncertain)
    assert.equal(1, #web:received())
  end)

  it("lets the process exit while both servers stall", function()
    local app = new_app ""
    local script = app:spawn(
      "exec",
      app:script(([[
        moonpost.spawn(function() moonpost.mail.send { to = "stall@example.org", text = "", timeout = "1h" } end)
        moonpost.spawn(function() moonpost.http.get("%s/?fault=stall", { timeout = "1h" }) end)
        while not io.open "go" do moonpost.sleep "10ms" end
      ]]):format(web.url))
    )
    support.eventually(function()
      return web:last() and smtp:last()
    end)
    app:write("go", "")
    assert.equal(0, script:wait())
  end)

  it("gives up on a name look-up that stalls, and does not wait for it", function()
    local library = support.folder() .. "/stalled.so"
    local source = "spec/support/stalled_lookup.c"
    assert.equal(0, support.run({ "cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source }).status)
    local env = {
      LD_PRELOAD = library,
      ASAN_OPTIONS = "verify_asan_link_order=0",
      MOONPOST_SMTP_URL = "smtp://stalls.test",
      no_proxy = "*",
    }
    local script = [[
      print(select(2, pcall(moonpost.http.get, "http://stalls.test/", { timeout = "100ms" })).code)
      print(select(2, pcall(moonpost.mail.send, { to = "a@example.org", text = "", timeout = "100ms" })).code)
    ]]
    assert.equal("timeout\ntimeout\n", new_app(""):exec(script, { env = env }).stdout)
  end)
end)
