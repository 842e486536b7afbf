-- Webhooks, secrets and `moonpost.crypto`, in the test kit.

local moonpost = require "moonpost"
local shop = require "spec.kit.shop"
local support = require "spec.support"

local crypto = moonpost.crypto

local function app(verify, keys, handler)
  local hook = { route = "order", verify = verify }
  for key, value in pairs(keys or {}) do
    hook[key] = value
  end
  return shop.app(handler or function() end, nil, { webhooks = { pay = hook }, limits = { cpu = "50ms" } })
end

local function logged(t)
  local lines = {}
  for _, entry in ipairs(t.logs) do
    lines[#lines + 1] = entry.webhook and entry.message or nil
  end
  return lines
end

local function trusting()
  return true
end

describe("a webhook", function()
  it("gives verify and the consumer the exact bytes, and copies only the headers that are listed", function()
    local body, shown, got = "\xEF\xBB\xBF{ not JSON \0\xFF\r\n", nil, nil
    local t = shop.launch {
      app = app(function(request)
        shown = { request.body, request.headers["x-sig"], request.query, request.target }
        request.body, request.headers["x-kind"] = "changed", "changed"
        return 42
      end, { headers = { "X-Kind", "x-absent" } }, function(msg)
        got = { msg.id, msg.body, msg.headers, msg.properties.content_type }
      end),
    }
    local headers = { ["X-Sig"] = "s", ["X-KIND"] = "paid", ["Content-Type"] = "application/json" }
    local answer = t:webhook("pay", { body = body, headers = headers, query = { a = "b c" } })
    assert.same({ 202, "42" }, { answer.status, answer.id })
    t:drain()
    assert.same({ body, "s", { a = "b c" }, "/pay?a=b%20c" }, shown)
    assert.same({ "42", body, { ["x-kind"] = "paid" }, "application/json" }, got)
  end)

  it("takes an id or true from verify, and nothing else", function()
    local verdict
    local t = shop.launch { app = app(function()
      return verdict
    end) }
    for _, wrong in ipairs { false, "", {}, 1.5, ("x"):rep(256), print } do
      verdict = wrong
      assert.equal(401, t:webhook("pay").status)
    end
    verdict = true
    assert.are_not.equal(t:webhook("pay", { json = {} }).id, t:webhook("pay").id)
    t:drain()
    assert.equal(2, #t:sent "order")
  end)

  it("refuses only the request whose verify raises, spins or hangs, and logs what it does not send", function()
    local t = shop.launch {
      app = app(function(request)
        while request.body == "spin" do
          pcall(string.len, "")
        end
        if request.body == "hang" then
          moonpost.sleep "1d"
        end
        return request.body ~= "raise" or error "no key table"
      end),
    }
    local answers = {}
    for _, body in ipairs { "raise", "spin", "hang" } do
      local answer = t:webhook("pay", { body = body })
      assert.equal(401, answer.status)
      answers[answer.body] = true
      assert.equal(202, t:webhook("pay").status)
    end
    assert.is_nil(next(answers, (next(answers))))
    for index, part in ipairs { "no key table", "used the CPU", "timed out after 5s" } do
      assert.matches(part, logged(t)[index])
    end
  end)

  it("keeps secrets and signatures out of the log, and a flood of errors too", function()
    local function verify(request)
      local secret = moonpost.secret "KEY"
      local mac = crypto.hmac("sha256", secret, request.body)
      local given = request.headers.sig:match "v1=(.*)"
      error(table.concat({ secret, crypto.hex(mac), crypto.base64(mac), given, request.query.token, "differ" }, " "))
    end
    local t = shop.launch { app = app(verify), env = { KEY = "s.cr%t" } }
    local request = { headers = { sig = "t=1,v1=abcdefgh" }, query = { token = "open/sesame" } }
    for _ = 1, 25 do
      t:webhook("pay", request)
    end
    assert.matches("webhooks_spec.lua:%d+: " .. ("%[hidden%] "):rep(5) .. "differ$", logged(t)[1])
    assert.equal(10, #logged(t))
    t:advance "1m"
    t:webhook("pay", request)
    assert.equal(15, t.logs[#t.logs].not_logged)
  end)

  it("answers 413 past max_size, and 503 without a server's name while Redis is away", function()
    local t = shop.launch { app = app(trusting, { max_size = 4 }) }
    assert.equal(413, t:webhook("pay", { body = "12345" }).status)
    t:down "redis"
    local answer = t:webhook("pay", { body = "1234" })
    assert.equal(503, answer.status)
    assert.not_matches("redis", answer.body:lower())
    t:up "redis"
    assert.equal(202, t:webhook("pay", { body = "1234" }).status)
  end)

  it("comes and goes with a reload", function()
    local t = shop.start(function() end)
    assert.equal(404, t:webhook("pay").status)
    t:reload(app(trusting))
    assert.equal(202, t:webhook("pay").status)
    t:reload(app(function() end))
    assert.equal(401, t:webhook("pay").status)
  end)

  it("is checked when the app loads", function()
    for part, keys in pairs {
      ['webhooks.pay.route: unknown route "ordre" (did you mean "order"?)'] = { route = "ordre" },
      ["webhooks.pay.max_size: a message may have only"] = { max_size = "9MiB" },
      ["webhooks.pay.headers[1]"] = { headers = { "x: y" } },
    } do
      assert.error_matches(function()
        shop.launch { app = app(trusting, keys) }
      end, part, 1, true)
    end
  end)
end)

describe("moonpost.secret", function()
  local SOURCE = 'local m = require "moonpost"; m.state.key = m.secret "KEY"; return { name = "shop" }'

  it("stops the load when it is missing or empty", function()
    local path = support.folder { ["app.lua"] = SOURCE } .. "/app.lua"
    for _, env in ipairs { {}, { KEY = "" } } do
      assert.error_matches(function()
        shop.launch { app = path, env = env }
      end, "app.lua:1: the secret KEY is missing or empty (set KEY, or KEY_FILE)", 1, true)
    end
  end)

  it("reads a file as an editor saves it, and again at each reload", function()
    local folder = support.folder { ["app.lua"] = SOURCE, key = "\xEF\xBB\xBFone\r\n" }
    local t = shop.launch { app = folder .. "/app.lua", env = { KEY_FILE = folder .. "/key" } }
    assert.equal("one", t.state.key)
    support.write(folder .. "/key", "two\n")
    t:reload()
    assert.equal("two", t.state.key)
  end)
end)

describe("moonpost.crypto", function()
  it("agrees with the test vectors of RFC 4231, RFC 2202 and FIPS 180", function()
    local data = "what do ya want for nothing?"
    local sha256 = "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"
    assert.equal(sha256, crypto.hex(crypto.hmac("sha256", "Jefe", data)))
    assert.equal("effcdf6ae5eb2fa2d27416d5f184df9c259a7c79", crypto.hex(crypto.hmac("sha1", "Jefe", data)))
    assert.equal(crypto.unhex "A9993E364706816ABA3E25717850C26C9CD0D89D", crypto.digest("sha1", "abc"))
    assert.equal(64, #crypto.hmac("sha512", "", ""))
  end)

  it("turns any bytes to text and back", function()
    for size = 0, 40 do
      local bytes = crypto.random(size) .. ("\0"):rep(size % 3)
      assert.equal(bytes, crypto.unhex(crypto.hex(bytes)))
      assert.equal(bytes, crypto.unbase64(crypto.base64(bytes)))
    end
    assert.equal("\xFB\xFF", crypto.unbase64 "-_8")
    assert.are_not.equal(crypto.random(16), crypto.random(16))
  end)

  it("compares strings, and takes a missing one for different", function()
    assert.is_true(crypto.equal("a\0b", "a\0b"))
    for _, pair in ipairs { { "a\0b", "a\0c" }, { "a", "ab" }, { "" }, {} } do
      assert.is_false(crypto.equal(pair[1], pair[2]))
    end
  end)

  it("refuses bad input without quoting it", function()
    for _, call in ipairs {
      { crypto.unhex, "sesame" },
      { crypto.unbase64, "ses=ame" },
      { crypto.unbase64, "sesame123" },
      { crypto.hmac, "sesame", "sha256", "" },
      { crypto.hmac, "sha256", nil, "sesame" },
      { crypto.random, -1 },
    } do
      local _, err = pcall(table.unpack(call, 1, 4))
      assert.equal("invalid", err.code)
      assert.not_matches("ses", err.message)
    end
  end)
end)
