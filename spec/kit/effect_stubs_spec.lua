local Http = require "moonpost.testing.http"
local Mail = require "moonpost.testing.mail"
local World = require "moonpost.testing.world"
local effect = require "spec.support.effect"
local http = require "moonpost.api.http"
local mail = require "moonpost.api.mail"

describe("the test kit's stubs", function()
  local world, machine, web, smtp
  before_each(function()
    world = World.new()
    machine, web, smtp = world:machine(), Http.new(world), Mail.new(world)
    machine.host.http, machine.host.mail = web:binding(machine), smtp:binding(machine)
  end)

  -- The result, the error, and the virtual seconds that the call took.
  local function run(fn, ...)
    local arguments, started, outcome = { ... }, world.now, nil
    machine.loop:spawn(function()
      outcome = { effect(function()
        return fn(table.unpack(arguments))
      end) }
    end)
    assert.is_true(world:advance(3600, function()
      return outcome
    end))
    return outcome[1], outcome[2], world.now - started
  end

  it("answer requests in turn, repeat the last reply, and record what arrived", function()
    web:stub("post", "https://hook.test", { status = 429, headers = { ["Retry-After"] = 60 } }, { json = { id = 7 } })
    local function post()
      return run(http.post, "https://hook.test/", { json = { n = 1 }, query = { a = 1 }, auth = { bearer = "t" } })
    end
    assert.equal(60, select(2, post()).retry_after)
    assert.equal(7, post().data.id)
    assert.equal("application/json", post().headers["content-type"])
    assert.equal(3, #web.requests)
    local first = web.requests[1]
    assert.same(
      { "https://hook.test/?a=1", { n = 1 }, "Bearer t" },
      { first.url, first.data, first.headers.authorization }
    )
    assert.same({}, web:unstubbed())
  end)

  it("match wildcards, prefer the newest, and let the client follow redirects", function()
    web:stub("*", "https://*", function(request)
      return { body = request.url }
    end)
    web:stub("GET", "https://a.test/old", { status = 302, headers = { location = "new" } })
    assert.equal("https://a.test/new", run(http.get, "https://a.test/old").body)
  end)

  it("list a request that has no stub", function()
    web:stub("GET", "https://a.test/x.y")
    assert.equal("unavailable", select(2, run(http.get, "https://a.test/x-y")).code)
    assert.matches("^HTTP GET https://a.test/x%-y %(try t.http:stub", web:unstubbed()[1])
  end)

  it("delay and fail on the virtual clock, as the real servers do", function()
    local plan = { { delay = "3s" }, { fail = "refuse" }, { fail = "reset" }, { fail = "stall" }, { delay = "1m" } }
    web:stub("GET", "http://a.test/", table.unpack(plan))
    smtp:stub("*", table.unpack(plan))
    for _, call in ipairs { { http.get, "http://a.test/" }, { mail.send, { to = "a@example.org", text = "" } } } do
      for _, expected in ipairs {
        { 3 },
        { 0, "unavailable" },
        { 0, "unavailable", true },
        { 20, "timeout", true },
        { 20, "timeout", true },
      } do
        local _, err, seconds = run(table.unpack(call))
        assert.same(expected, { seconds, err and err.code, err and err.uncertain })
      end
    end
    assert.same({ 4, 4 }, { #web.requests, #smtp.sent })
  end)

  it("keep the mails that were taken, and refuse by address", function()
    smtp:stub("gone@example.org", { status = 451 }, { status = 550 })
    local refused = { to = { "ann@example.org", "gone@example.org" }, text = "a" }
    assert.is_nil(select(2, run(mail.send, refused)).permanent)
    local _, err = run(mail.send, refused)
    assert.same({ true, "gone@example.org" }, { err.permanent, err.recipient })
    local result = run(mail.send, { to = "Ann <ann@example.org>", subject = "谢谢", html = "<p>" })
    assert.same({
      {
        from = "moonpost@machine-1",
        to = "Ann <ann@example.org>",
        recipients = { "ann@example.org" },
        subject = "谢谢",
        html = "<p>",
        message_id = result.message_id,
        time = world.epoch,
      },
    }, smtp.sent)
  end)

  it("give a refusal the words that decide whose fault it is", function()
    smtp:stub("*", { status = 550, text = "relay not permitted" }, { status = 550, text = "<relay@a.test> is unknown" })
    assert.is_nil(select(2, run(mail.send, { to = "relay@a.test", text = "a" })).permanent)
    assert.is_true(select(2, run(mail.send, { to = "relay@a.test", text = "a" })).permanent)
  end)

  it("see an international host in punycode", function()
    web:stub("GET", "https://xn--bcher-kva.test/")
    assert.equal(200, run(http.get, "https://Bücher.test/").status)
  end)

  it("refuse a reply that they cannot give", function()
    assert.matches('did you mean "status"', select(2, pcall(web.stub, web, "GET", "*", { statsu = 1 })).message)
    assert.matches('did you mean "reset"', select(2, pcall(smtp.stub, smtp, "*", { fail = "rest" })).message)
  end)
end)
