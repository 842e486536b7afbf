-- The HTTP server of the host, and what it does about clients that are slow, many or gone.

local admin = require "spec.support.admin"
local host = require "moonpost.host"
local support = require "spec.support"
local task = require "moonpost.async.task"

local DROPPED = { limit = 413, room = 503 }

-- Echoes each request. It refuses /refuse unread, never answers /hold, and answers /large with more than fits a socket.
local function serve(options)
  local loop, held = task.current().loop, {}
  local server, port
  local id = loop:watch(function()
    for arrival in server.next, server do
      if arrival.target == "/hold" then
        held[#held + 1] = arrival
      elseif arrival.target == "/refuse" then
        server:reply(arrival.ticket, 401, {}, "")
      elseif not arrival.body then
        server:admit(arrival.ticket, options.limit or 1000)
      else
        local body = arrival.target == "/large" and ("x"):rep(16 << 20) or arrival.body
        server:reply(
          arrival.ticket,
          DROPPED[arrival.dropped] or 200,
          { Seen = arrival.method .. " " .. arrival.target },
          body
        )
      end
    end
  end)
  local listen = { address = "127.0.0.1", port = 0, connections = 4, seconds = options.seconds or 60, room = 1000 }
  server, port = assert(host.admin.listen(id, listen))
  support.cleanup(function()
    server:close()
    loop:unwatch(id)
  end)
  return port, server, held
end

local function crowd(kind, options)
  return support.run({ "/usr/bin/python3", "-I", "spec/host/crowd.py", tostring((serve(options or {}))), kind }).stdout
end

describe("the host's HTTP server", function()
  it("hands over the target as it was sent, and the body's bytes", function()
    local url = "http://127.0.0.1:" .. serve {}
    for _ = 1, 2 do
      local status, body, headers = admin.http("PUT", url .. "/a%2Fb%00?c=%20+", "\0\xFF\r\n")
      assert.same({ 200, "\0\xFF\r\n", "PUT /a%2Fb%00?c=%20+" }, { status, body, headers.seen })
    end
  end)

  for _, kind in ipairs { "slow head", "slow body", "no reading" } do
    it("cuts off a client at its deadline: " .. kind, function()
      assert.equal("cut off", crowd(kind, { seconds = 0.2 }))
    end)
  end

  it("drops a body past its limit or the shared room, and has the room again afterwards", function()
    assert.equal("413 200 200", crowd "sizes")
    assert.equal("503 200 200", crowd("sizes", { limit = 2000 }))
  end)

  it("lets a client that is still sending read why it was refused", function()
    assert.equal("401", crowd "eager")
  end)

  it("keeps to its number of connections, and makes idle ones give way", function()
    assert.equal("200 after an idler left", crowd "idlers")
  end)

  it("frees the places of clients that vanish", function()
    assert.equal("200", crowd "vanish")
  end)

  it("closes with a request unanswered, and ignores the late reply", function()
    local port, server, held = serve {}
    local curl = support.start { "curl", "-sq", "--noproxy", "*", ("http://127.0.0.1:%d/hold"):format(port) }
    local arrival = support.eventually(function()
      return held[1]
    end)
    server:close()
    server:reply(arrival.ticket, 200, {}, "late")
    assert.are_not.equal(0, curl:wait())
    assert.equal("", curl:output())
  end)
end)
