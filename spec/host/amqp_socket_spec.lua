local host = require "moonpost.host"
local native = require "moonpost.native"
local peer = require "spec.host.peer"
local support = require "spec.support"
local wire = require "spec.host.wire"

describe("an AMQP socket", function()
  local client, socket, queue

  before_each(function()
    client, queue = support.amqp(), support.name()
    socket = client.socket
    client:call("queue.declare", { queue = queue, exclusive = true, arguments = { ["x-max-length"] = 100 } })
  end)

  it("carries bodies of any size around that of a frame", function()
    for _, size in ipairs { 0, 1, 131063, 131064, 131065, 2 * 131064, 3000000 } do
      local body = host.random(size)
      assert.is_true(client:publish("", queue, body))
      assert.is_true(client:get(queue).body == body)
    end
  end)

  it("gives deliveries, and settles them", function()
    client:publish("", queue, "body", { message_id = "id" })
    local properties = native.amqp.encode_properties { message_id = "id" }
    assert.same({ consumer_tag = "mine" }, client:call("basic.consume", { queue = queue, consumer_tag = "mine" }))
    assert.same({ "deliver", 1, 1, false, "", queue, properties, "body", "mine" }, { client:event() })
    socket:send(1, "basic.nack", { delivery_tag = 1, requeue = true })
    assert.same({ "deliver", 1, 2, true, "", queue, properties, "body", "mine" }, { client:event() })
    socket:ack(1, 2, true)
    socket:heartbeat()
    client:call "channel.close"
    client:open()
    assert.equal(0, (client:depth(queue)))
  end)

  it("gives a return before its confirm", function()
    socket:publish(1, "", queue .. ".absent", "\0\0", "body")
    assert.same({ "return", 1, "NO_ROUTE", "", queue .. ".absent", "\0\0", "body" }, { client:event() })
    assert.same({ "confirm", 1, 1, false, true }, { client:event() })
  end)

  it("refuses what does not fit, and stays usable", function()
    local long, _, unsent = ("x"):rep(256), socket:traffic()
    local function properties(size)
      return wire.headers(wire.table("h", string.pack(">c1s4", "S", ("x"):rep(size - 13))))
    end
    assert.matches("routing key is longer than 255", select(2, socket:publish(1, "", long, "\0\0", "")))
    assert.matches("exchange's name is longer", select(2, socket:publish(1, long, "", "\0\0", "")))
    assert.matches("take 131053 bytes", select(2, socket:publish(1, "", queue, properties(131053), "")))
    assert.matches("^queue: is 256 bytes", select(2, socket:send(1, "queue.declare", { queue = long })))
    assert.matches("does not fit", select(2, socket:send(1, "queue.declare", { arguments = { a = long:rep(600) } })))
    assert.equal(unsent, select(2, socket:traffic()))
    assert.is_true(socket:publish(1, "", queue, properties(131052), ""))
    assert.same({ "confirm", 1, 1, false, true }, { client:event() })
    assert.error_matches(function()
      socket:send(1, "queue.nonsense")
    end, "is not a method")
  end)
end)

describe("an AMQP socket on a scripted server", function()
  local function events_of(bytes)
    local _, next_event = peer.connect("amqp", peer.serve(bytes, "close"))
    local events = {}
    repeat
      events[#events + 1] = next_event()
    until events[#events][1] == "closed"
    return table.remove(events)[2], events
  end

  it("joins messages whose frames are interleaved", function()
    local _, events = events_of(table.concat {
      wire.deliver(1, 5) .. wire.deliver(2, 6) .. wire.header(1, 4) .. wire.body(1, "ab") .. wire.frame(8, 0, ""),
      wire.header(2, 0) .. wire.method(3, 60, 120, string.pack(">I8B", 9, 1)) .. wire.body(1, "cd"),
    })
    assert.same({
      { "deliver", 2, 6, true, "orders", "order.created", "\0\0", "", "consumer" },
      { "confirm", 3, 9, true, false },
      { "deliver", 1, 5, true, "orders", "order.created", "\0\0", "abcd", "consumer" },
    }, events)
  end)

  it("takes a header of 1 MiB, and does not judge its properties", function()
    local properties = ("\255"):rep((1 << 20) - 12)
    local _, events = events_of(wire.deliver(1, 1) .. wire.header(1, 0, properties) .. wire.ack(1, 1))
    assert.is_true(events[1][7] == properties)
    assert.equal("confirm", events[2][1])
  end)

  for name, case in pairs {
    ["another protocol"] = { "HTTP/1.1 400 Bad Request\r\n", "does not speak AMQP" },
    ["a larger frame, before it has come"] = { string.pack(">BI2I4", 3, 1, (1 << 20) + 1), "more than 1 MiB" },
    ["a frame without its end"] = { wire.ack(1, 1):sub(1, -2) .. "\0", "end byte" },
    ["a method that is cut off"] = { wire.method(1, 60, 80, "\0"), "malformed method" },
    ["a header that is cut off"] = { wire.deliver(1, 1) .. wire.frame(2, 1, "\0"), "malformed content header" },
    ["a body without a header"] = { wire.body(1, "a"), "out of turn" },
    ["more body than was announced"] = { wire.deliver(1, 1) .. wire.header(1, 1) .. wire.body(1, "ab"), "out of turn" },
    ["a table nested without end"] = { wire.start(wire.nested(140000)), "malformed method" },
    ["a method of a client's"] = { wire.method(0, 10, 11, wire.nested(140000)), "not for a client" },
  } do
    it("closes on " .. name, function()
      local reason, events = events_of(wire.ack(1, 1) .. case[1])
      assert.matches(case[2], reason)
      assert.same({ { "confirm", 1, 1, false, true } }, events)
    end)
  end
end)
