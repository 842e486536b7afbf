local effect = require "spec.support.effect"
local host = require "moonpost.host"
local http = require "moonpost.api.http"
local native = require "moonpost.native"
local outside = require "spec.support.outside"
local support = require "spec.support"
local task = require "moonpost.async.task"

local function call(method, url, options, scope)
  return effect(function()
    return http[method](url, options)
  end, scope)
end

local function succeeds(...)
  local response, err = call(...)
  return response or error(tostring(err), 2)
end

local function fails(code, words, ...)
  local _, err, scope = call(...)
  assert.equal(code, err and err.code, tostring(err))
  assert.matches(words, err.message, 1, true)
  assert.equal(err.uncertain, scope.uncertain)
  return err
end

local function redirect(server, status, location)
  return ("%s/?status=%d&header=%s"):format(server.url, status, native.url_encode("Location: " .. location))
end

describe("moonpost.http", function()
  local plain, other, secure
  setup(function()
    plain, other, secure = outside.http(), outside.http(), outside.http "server"
  end)

  it("sends JSON, and gives status, headers, body and data", function()
    local query = { status = 201, body = '{"id":9007199254740993}', header = { "X-A: 1", "x-a: 2", "X-Empty:" } }
    local response = succeeds("post", plain.url, { json = { name = "李" }, query = query, headers = { ["X-N"] = 7 } })
    assert.equal(201, response.status)
    assert.same({ "1, 2", "" }, { response.headers["x-a"], response.headers["x-empty"] })
    assert.equal(9007199254740993, response.data.id)
    local got = plain:last()
    assert.same({ "POST", native.hex '{"name":"李"}' }, { got.method, got.body })
    assert.same({ "application/json", "7" }, { got.headers["content-type"], got.headers["x-n"] })
  end)

  it("encodes queries, forms and paths, and sends any bytes with any method", function()
    succeeds("put", plain.url .. "/é?a=1#top", { query = { q = "x&y z", n = { 1, 2.5 } }, form = { ["k="] = true } })
    assert.equal("/%c3%a9?a=1&n=1&n=2.5&q=x%26y%20z", plain:last().target:lower())
    assert.equal(native.hex "k%3D=true", plain:last().body)
    local bytes = ("\0\255\r\n"):rep(30000)
    succeeds("request", { method = "propfind", url = plain.url, body = bytes, headers = { ["X-Empty"] = "" } })
    local got = plain:last()
    assert.same({ "PROPFIND", "" }, { got.method, got.headers["x-empty"] })
    assert.is_true(got.body == native.hex(bytes))
    assert.equal("", succeeds("request", { method = "HEAD", url = plain.url .. "?size=10" }).body)
    succeeds("post", plain.url)
    assert.equal("0", plain:last().headers["content-length"])
    assert.is_nil(plain:last().headers["content-type"])
  end)

  it("decodes `data` only when it is read", function()
    local response = succeeds("get", plain.url .. "?body=hello")
    local _, err = pcall(function()
      return response.data
    end)
    assert.matches("not JSON", err.message)
    assert.is_nil(succeeds("delete", plain.url).data)
  end)

  it("reuses a connection, and passes the traceparent on", function()
    local traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    succeeds("get", plain.url .. "/reuse")
    succeeds("get", plain.url .. "/reuse", nil, { traceparent = traceparent })
    local first, second = table.unpack(plain:received "/reuse")
    assert.equal(first.peer, second.peer)
    assert.same({ nil, traceparent }, { first.headers.traceparent, second.headers.traceparent })
  end)

  it("raises for a status outside 2xx unless it is accepted, and shows no secret", function()
    local url = ("http://ann:s%%40cret@%s/secret?status=404"):format(plain.address)
    local err = fails("http_status", "status 404", "get", url)
    assert.equal(("HTTP GET to %s: status 404"):format(plain.url), err.message)
    assert.same({ 404, "" }, { err.status, err.response.body })
    assert.is_nil(err.uncertain)
    assert.equal("Basic " .. native.base64 "ann:s@cret", plain:last().headers.authorization)
    assert.equal(404, succeeds("get", url, { accept = { 404 } }).status)
  end)

  it("keeps the start of a refusal's body, less the credentials that it echoes", function()
    local query = { status = 402, body = '{\n  "error": "card declined", "key": "sk_live_1234"}' .. ("x"):rep(900) }
    local err = fails("http_status", "402", "post", plain.url, { query = query, auth = { bearer = "sk_live_1234" } })
    assert.matches('status 402: { "error": "card declined", "key": "[hidden]"}xx', err.message, 1, true)
    assert.is_true(#err.message < 400)
    assert.equal(query.body, err.response.body)
  end)

  it("gives a reply as it came when its Content-Encoding is no compression, or is wrong", function()
    for _, label in ipairs { "UTF-8", "binary", "gzip" } do
      local query = { body = "paid", header = "Content-Encoding: " .. label }
      assert.equal("paid", succeeds("post", plain.url, { query = query }).body)
    end
    local query = { body = "paid", header = "Content-Encoding: UTF-8", gzip = 1 }
    assert.equal("paid", succeeds("post", plain.url, { query = query }).body)
  end)

  describe("over HTTP/2", function()
    local server
    local function post(body)
      return "post", server.url, { body = body, ca = support.certificates().ca }
    end
    before_each(function()
      server = outside.http2()
    end)

    it("sends again what a server that goes away has not processed", function()
      local ended, failures = 0, {}
      for caller = 1, 20 do
        task.current().loop:spawn(function()
          for number = 1, 10 do
            failures[#failures + 1] = select(2, call(post(caller .. "." .. number)))
          end
          ended = ended + 1
        end)
      end
      support.eventually(function()
        return ended == 20
      end)
      assert.same({}, failures)
      assert.equal(200, #server:received())
    end)

    it("is certain of a stream that was refused, and never repeats one that may have been processed", function()
      succeeds(post "refuse")
      assert.is_nil(fails("unavailable", "without processing", post "never").uncertain)
      for _, fault in ipairs { "reset", "drop", "leave" } do
        succeeds(post "first")
        assert.is_true(fails("unavailable", server.url, post(fault)).uncertain)
        assert.equal(1, #server:received(fault))
      end
    end)
  end)

  it("takes the next wait from Retry-After, within bounds", function()
    local date = "Date: Wed, 21 Oct 2015 07:28:00 GMT"
    for _, case in ipairs {
      { 429, "120", 120 },
      { 503, "Wed, 21 Oct 2015 07:30:30 GMT", 150 },
      { 503, "Wed, 21 Oct 2015 07:00:00 GMT", 1 },
      { 429, ("9"):rep(400), 3600 },
      { 429, "soon" },
      { 500, "120" },
    } do
      local query = { status = case[1], header = { "Retry-After: " .. case[2], date } }
      assert.equal(case[3], fails("http_status", "status", "get", plain.url, { query = query }).retry_after)
    end
  end)

  it("refuses bad options before anything is sent", function()
    local before, url = #plain:received(), plain.url
    fails("invalid", "line break", "get", url .. "/a\r\nX-Evil: 1")
    fails("invalid", "line break", "get", url, { headers = { ["X-A"] = "secret\nX-Evil: 1" } })
    fails("invalid", "line break", "get", url, { headers = { ["X-A\r\nX-Evil"] = "1" } })
    fails("invalid", "line break", "get", url, { auth = { bearer = "a\rb" } })
    fails("invalid", "not a method", "request", { method = "GET / HTTP/1.1\r\n", url = url })
    fails("invalid", 'begin with "http://"', "get", "file://" .. support.folder { a = "a" } .. "/a")
    fails("invalid", 'did you mean "headers"?', "get", url, { header = {} })
    fails("invalid", "follows from the body", "post", url, { headers = { ["content-length"] = 1 } })
    fails("invalid", "only one of", "post", url, { json = {}, body = "" })
    fails("invalid", 'try "5s"', "get", url, { timeout = 5 })
    fails("invalid", "must be a string", "get", nil)
    assert.equal(before, #plain:received())
  end)

  describe("on a redirect", function()
    local options = { json = 1, auth = { bearer = "t" }, headers = { ["X-Api-Key"] = "k", Accept = "a/b" } }

    it("keeps credentials for the same origin alone", function()
      succeeds("post", redirect(plain, 307, "next"), options)
      local got = plain:last()
      assert.same({ "/next", "POST", "Bearer t" }, { got.target, got.method, got.headers.authorization })
      succeeds("post", redirect(plain, 308, other.url):gsub("//", "//ann:secret@", 1), options)
      got = other:last()
      assert.same({ "POST", native.hex "1", "a/b" }, { got.method, got.body, got.headers.accept })
      assert.same({}, { got.headers.authorization, got.headers["x-api-key"] })
    end)

    it("turns a write into a GET only when the server says that it is done", function()
      succeeds("post", redirect(plain, 303, "/result"), options)
      assert.same({ "GET", "" }, { plain:last().method, plain:last().body })
      fails("http_status", "turn the call into a GET", "post", redirect(plain, 301, "/moved"), options)
      assert.equal(200, succeeds("get", redirect(plain, 301, "/moved")).status)
      assert.equal(302, succeeds("get", redirect(plain, 302, "/moved"), { accept = { 302 } }).status)
    end)

    it("stops at the limit, at other schemes and at a step down from https", function()
      local twice = redirect(plain, 302, redirect(plain, 302, "/end"))
      fails("http_status", "`redirects` allows 1", "get", twice, { redirects = 1 })
      fails("http_status", 'begin with "http://"', "get", redirect(plain, 302, "ftp://" .. plain.address))
      fails("http_status", "https to http", "get", redirect(secure, 302, plain.url), { ca = support.certificates().ca })
    end)
  end)

  it("verifies the server's certificate and name, and can show its own", function()
    local files = support.certificates()
    assert.equal("hi", succeeds("get", secure.url .. "?body=hi", { ca = files.ca }).body)
    assert.is_nil(fails("tls", "`ca`", "get", secure.url).uncertain)
    fails("tls", "certificate", "get", secure.url, { ca = files.other_ca })
    fails("tls", "name", "get", outside.http("misnamed").url, { ca = files.ca })
    local strict = outside.http("server", true)
    fails("unavailable", strict.url, "get", strict.url, { ca = files.ca })
    assert.equal(200, succeeds("get", strict.url, files.client).status)
  end)

  for _, scheme in ipairs { "http", "https" } do
    it("calls a failure uncertain once the request has gone, over " .. scheme, function()
      local server, ca = scheme == "http" and plain or secure, support.certificates().ca
      for _, fault in ipairs { "close", "cut", "garbage" } do
        succeeds("get", server.url, { ca = ca })
        local options = { ca = ca, query = { fault = fault, size = 100 } }
        assert.is_true(fails("unavailable", server.url, "post", server.url .. "/" .. fault, options).uncertain)
        assert.equal(1, #server:received("/" .. fault), "a reused connection must not repeat a write")
      end
      local stalled = server.url .. "?fault=stall"
      support.eventually(function()
        assert.is_true(fails("timeout", "within 100ms", "post", stalled, { ca = ca, timeout = "100ms" }).uncertain)
      end)
    end)
  end

  it("repeats a read outside a step when a reused connection closes", function()
    succeeds("get", plain.url)
    assert.equal(200, succeeds("get", plain.url .. "/stale?fault=close&times=1").status)
  end)

  it("is certain when there was no connection", function()
    local closed = "http://127.0.0.1:" .. host.system.free_port()
    assert.is_nil(fails("unavailable", "connect", "post", closed).uncertain)
    assert.is_true(fails("unavailable", "connect", "post", redirect(plain, 303, closed)).uncertain)
    local no_handshake = "https://" .. outside.smtp({ silent = true }).address
    assert.is_nil(fails("timeout", "no connection", "post", no_handshake, { timeout = "50ms" }).uncertain)
  end)

  it("limits the reply's size, inflated too", function()
    assert.equal(1000, #succeeds("get", plain.url .. "?size=1000&gzip=1", { max_size = 1000 }).body)
    fails("limit", "larger than 1000 bytes", "get", plain.url .. "?size=1001", { max_size = 1000 })
    fails("limit", "max_size", "get", plain.url .. "?size=9000000&gzip=1")
    fails("unavailable", "too many headers", "get", plain.url .. "?" .. ("header=a:b&"):rep(600))
  end)

  it("hangs up when its caller is stopped, and leaves the effect in doubt", function()
    local scope = {}
    task.current().loop:spawn(function()
      call("post", plain.url .. "/abandoned?fault=stall", { timeout = "1h" }, scope)
    end)
    support.eventually(function()
      return plain:received("/abandoned")[1]
    end)
    require("moonpost.app.guard").stop(scope, require("moonpost.errors").new("timeout", "stopped"))
    plain.process:await '"hung_up": "/abandoned"'
    assert.is_true(scope.uncertain)
  end)
end)

describe("an HTTP connection", function()
  it("is not inherited by a program that a handler starts", function()
    local function inherited()
      local listing <close> = assert(io.popen "ls -l /proc/self/fd")
      return select(2, listing:read("a"):gsub("socket:", ""))
    end
    local first, second = outside.http(), outside.http()
    succeeds("get", first.url)
    local before = inherited()
    succeeds("get", second.url)
    assert.equal(before, inherited())
  end)
end)
