local host = require "moonpost.host"
local native = require "moonpost.native"
local peer = require "spec.host.peer"
local support = require "spec.support"
local task = require "moonpost.async.task"

local function shared_redis(name)
  return { host = name or "127.0.0.1", port = native.parse_url(support.servers.redis_url()).port }
end

-- The first event after "open", for a PING that was written before the connection was up.
local function ping(address)
  local socket, next_event = peer.connect("redis", address)
  socket:send { "PING" }
  local event = next_event()
  return event[1] == "open" and next_event() or event
end

describe("a socket", function()
  it("reaches an IPv4-only server as localhost, and an IPv6 one by its address", function()
    assert.same({ "reply", "PONG" }, ping(shared_redis "localhost"))
    assert.same({ "reply", "PONG" }, ping(peer.serve("+PONG\r\n", "stay", "::1")))
  end)

  it("reports a refusal once, and drops what is written afterwards", function()
    local socket, next_event = peer.connect("redis", { host = "127.0.0.1", port = host.system.free_port() })
    assert.same({ "closed", "cannot connect: Connection refused" }, next_event())
    socket:send { "PING" }
    assert.same({}, { socket:next() })
    assert.same({ 0, 0 }, { socket:traffic() })
  end)

  it("reports a name that does not resolve", function()
    assert.matches("^cannot resolve : ", ping({ host = "", port = 1 })[2])
  end)

  it("gives what came before the server hung up", function()
    local _, next_event = peer.connect("redis", peer.serve(":1\r\n:2\r\n$5\r\ncut", "close"))
    local events = { next_event(), next_event(), next_event(), next_event() }
    assert.same(
      { { "open" }, { "reply", 1 }, { "reply", 2 }, { "closed", "the server closed the connection" } },
      events
    )
  end)

  it("sends what is buffered when it is closed, and says nothing more", function()
    local socket, next_event = peer.connect("redis", shared_redis())
    local key, redis = support.name(), support.redis()
    next_event()
    socket:send { "SET", key, "sent", "EX", 60 }
    socket:close()
    socket:close()
    support.eventually(function()
      return redis("GET", key) == "sent"
    end)
    assert.same({}, { socket:next() })
  end)

  it("can be closed while its name is being looked up", function()
    for _ = 1, 50 do
      host.redis.connect(0, shared_redis "localhost"):close()
    end
    assert.same({ "reply", "PONG" }, ping(shared_redis "localhost"))
  end)

  it("does not block on a server that never reads", function()
    local socket, next_event = peer.connect("redis", peer.serve "")
    next_event()
    socket:send { ("x"):rep(32e6) }
    local unsent = support.eventually(function()
      local _, bytes = socket:traffic()
      return bytes < 32e6 and bytes
    end)
    assert.is_true(unsent > 0)
  end)

  it("stops reading while its input is not taken, and then goes on", function()
    local reply = "$100000\r\n" .. ("x"):rep(100000) .. "\r\n"
    local socket, next_event = peer.connect("redis", peer.serve(reply:rep(100)))
    support.eventually(function()
      return socket:traffic() >= 2 << 20
    end)
    for _ = 1, 50 do
      task.sleep(0.001)
    end
    assert.is_true(socket:traffic() < 3 << 20)
    next_event()
    for _ = 1, 100 do
      assert.equal(100000, #next_event()[2])
    end
  end)
end)

describe("a Redis socket", function()
  it("gives each kind of reply", function()
    local socket, next_event = peer.connect("redis", shared_redis())
    socket:send { "EVAL", "return { ARGV, false, -7, {}, { err = 'ERR inner' } }", 0, "a\r\n\0", "", -1, 0.1, 2.0 }
    socket:send { "GET", support.name() }
    socket:send { "NONSENSE" }
    assert.same({ "open" }, next_event())
    assert.same(
      { "reply", { { "a\r\n\0", "", "-1", "0.1", "2" }, false, -7, {}, { err = "ERR inner" } } },
      next_event()
    )
    assert.same({ "reply", false }, next_event())
    assert.equal("error", next_event()[1])
  end)

  it("sends nothing of a command with a bad word", function()
    local socket, next_event = peer.connect("redis", shared_redis())
    assert.error_matches(function()
      socket:send { "ECHO", true }
    end, "word 2 of the command must be a string or a number, not a boolean")
    local large = host.random(5e6)
    socket:send { "ECHO", large }
    next_event()
    assert.is_true(next_event()[2] == large)
  end)

  it("closes on what is not Redis", function()
    assert.matches("is this Redis", ping(peer.serve "HTTP/1.1 400 Bad Request\r\n")[2])
  end)
end)

describe("TLS", function()
  local certificates, ports

  setup(function()
    certificates, ports = support.certificates(), {}
    for name, files in pairs {
      good = certificates.server,
      misnamed = certificates.misnamed,
      strict = certificates.server,
    } do
      local tls = { ca = files.ca, cert = files.cert, key = files.key, verify = name == "strict" }
      ports[name] = support.servers.redis({ tls = tls }).tls_port
    end
  end)

  local function outcome(server, tls, name)
    return ping({ host = name or "localhost", port = ports[server], tls = tls })[2]
  end

  it("accepts a certificate for the name or the address", function()
    assert.equal("PONG", outcome("good", { ca = certificates.ca }))
    assert.equal("PONG", outcome("good", { ca = certificates.ca }, "127.0.0.1"))
    assert.equal("PONG", outcome("misnamed", { ca = certificates.ca, name = "elsewhere.test" }))
  end)

  it("refuses a certificate for another", function()
    assert.matches("name mismatch", outcome("misnamed", { ca = certificates.ca }))
    assert.matches("address mismatch", outcome("misnamed", { ca = certificates.ca }, "127.0.0.1"))
    assert.matches("cannot use the server's name", outcome("misnamed", { ca = certificates.ca, name = "" }))
  end)

  it("refuses a certificate from an unknown authority", function()
    assert.matches("^TLS handshake failed: .*certificate", outcome("good", { ca = certificates.other_ca }))
    assert.matches("^TLS handshake failed: .*certificate", outcome("good", {}))
  end)

  it("shows a client certificate", function()
    assert.equal("PONG", outcome("strict", certificates.client))
    assert.not_equal("PONG", outcome("strict", { ca = certificates.ca }))
  end)

  it("names a file that it cannot use", function()
    local missing, client = support.folder() .. "/ca.pem", certificates.client
    assert.equal("TLS cannot use " .. missing .. ": No such file or directory", outcome("good", { ca = missing }))
    local mismatched = { ca = client.ca, cert = client.cert, key = certificates.server.key }
    assert.matches("TLS cannot use " .. mismatched.key, outcome("good", mismatched), 1, true)
  end)

  it("fails against a plain server", function()
    local address = peer.serve "-ERR this is not TLS\r\n"
    address.tls = { ca = certificates.ca }
    assert.matches("^TLS handshake failed", ping(address)[2])
  end)

  it("carries more than the kernel holds, both ways", function()
    local address = { host = "localhost", port = ports.good, tls = { ca = certificates.ca } }
    local socket, next_event = peer.connect("redis", address)
    local large = host.random(3e6)
    for _ = 1, 4 do
      socket:send { "ECHO", large }
    end
    next_event()
    for _ = 1, 4 do
      assert.is_true(next_event()[2] == large)
    end
  end)
end)

describe("the resolver", function()
  it("gives numeric addresses", function()
    for name, address in pairs { localhost = "127.0.0.1", ["::1"] = "::1" } do
      local lookup, await = peer.watch(function(id)
        return host.resolver.lookup(id, name)
      end)
      assert.matches(address, table.concat(await(lookup.result)[1], " "), 1, true)
    end
  end)
end)
