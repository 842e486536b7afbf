-- What is fuzzed. A target's `check` takes any bytes and raises if a promise about them is broken; `seeds` are good inputs.

local native = require "moonpost.native"
local same = require "spec.host.same"
local wire = require "spec.host.wire"

local amqp, json = native.amqp, native.json

local targets = {}

-- A parser gives a result or a readable reason, and never raises.
local function parsed(value, reason)
  assert(value ~= nil or (type(reason) == "string" and utf8.len(reason) and #reason < 1000), "no readable reason")
  return value
end

targets.frames = {
  seeds = {
    wire.start(wire.nested(3)) .. wire.frame(8, 0, "") .. wire.ack(1, 7),
    wire.deliver(1, 1) .. wire.header(1, 4) .. wire.body(1, "ab") .. wire.ack(2, 1) .. wire.body(1, "cd"),
    wire.method(1, 60, 50, string.pack(">I2s1s1s1", 312, "NO_ROUTE", "", "key")) .. wire.header(1, 0),
    wire.method(1, 20, 40, string.pack(">I2s1I2I2", 404, "NOT_FOUND", 50, 10)),
  },
  check = function(bytes)
    local frames = _G.frames
    assert(same({ frames(bytes, #bytes) }, { frames(bytes, 1) }), "the events depend on how the bytes arrive")
  end,
}

-- All that decodes can be encoded again, except for floats that no broker would pass on.
local function encoded(bytes, reason)
  assert(bytes or reason:find "infinite or not a number", reason)
  return bytes
end

targets.properties = {
  seeds = {
    wire.headers(wire.nested(64)),
    amqp.encode_properties {
      message_id = "id",
      timestamp = 1,
      priority = 2,
      headers = { a = { 1, 2.5, "text", true, json.null }, b = amqp.typed("D", { 1, 2 }), c = amqp.typed("f", 1) },
    },
  },
  check = function(bytes)
    local id, more, traceparent = amqp.peek(bytes)
    local exact = parsed(amqp.decode_properties(bytes, true))
    assert((exact == nil) == (parsed(amqp.decode_properties(bytes)) == nil), "only one way of decoding works")
    local plain = exact and not exact.content_encoding and same(exact.headers or {}, { traceparent = traceparent })
    assert(more or plain, "peek hides something")
    if exact then
      assert(id == exact.message_id, "peek finds another id")
      local again = encoded(amqp.encode_properties(exact))
      assert(not again or same(exact, amqp.decode_properties(again, true)), "a value changed")
    end
  end,
}

targets.table = {
  seeds = { wire.nested(5), amqp.encode_table { body = "text", errors = { { at = 1.5 } }, round = 1 } },
  check = function(bytes)
    local fields = parsed(amqp.decode_table(bytes))
    local again = fields and encoded(amqp.encode_table(fields))
    assert(not again or same(fields, amqp.decode_table(again)), "a value changed")
  end,
}

local Check = require "moonpost.message.check"
local Envelope = require "moonpost.message.envelope"
local Headers = require "moonpost.message.headers"
local Notice = require "moonpost.message.notice"
local Parcel = require "moonpost.message.parcel"
local PROPERTIES = amqp.encode_properties { message_id = "id", headers = { a = 1 } }
local EXTRAS = { check = { after = { 1.5 }, expect = { "shop.email" } }, round = 1 }

targets.record = {
  seeds = {
    Envelope.write { route = "order", exchange = "orders", routing_key = "key", properties = PROPERTIES, body = "{}" },
    Envelope.write {
      exchange = "",
      routing_key = "queue",
      properties = PROPERTIES,
      body = "",
      check = EXTRAS.check,
      at = 1e9,
    },
  },
  check = function(bytes)
    local envelope = parsed(Envelope.read(bytes))
    if envelope then
      assert(same(envelope, Envelope.read(Envelope.write(envelope))), "a value changed")
    end
  end,
}

targets.parcel = {
  seeds = {
    Parcel.write(
      { route = "r", id = "i", exchange = "e", routing_key = "k", number = 1, extras = EXTRAS },
      PROPERTIES,
      "{}"
    ),
  },
  check = function(bytes)
    parsed(Parcel.read(bytes))
    parsed(Notice.read(bytes))
    parsed(Check.read(bytes))
  end,
}

-- Whatever a delivery's properties are, a copy of it can be published, and reads as the same message.
targets.copy = {
  seeds = {
    PROPERTIES,
    amqp.encode_properties { user_id = "u", headers = { ["x-moonpost-routing-key"] = "k", ["x-moonpost-round"] = 2 } },
  },
  check = function(bytes)
    local delivery = { exchange = "", routing_key = "key", properties = bytes, body = "body" }
    Headers.read(delivery, 64)
    local copy = Headers.copy(delivery, "queue")
    Headers.read(copy, 64)
    assert(copy.routing_key == delivery.routing_key and copy.round == delivery.round, "the identity changed")
    assert(copy.body == "body" and (copy.id == delivery.id or delivery.defect), "the message changed")
  end,
}

targets.json = {
  seeds = {
    '{"a":[],"b":{},"c":null,"d":199.99,"e":[-9223372036854775808,1e-7,true,null]}',
    '\u{FEFF}["\\u00e9\\ud836\\udc00\\n\\u0000é"]',
  },
  check = function(bytes)
    local value = parsed(json.decode(bytes))
    if value ~= nil then
      local text = assert(json.encode(value))
      assert(same(value, json.decode(text)), "a value changed")
      assert(json.encode((json.decode(text))) == text, "the text changed")
    end
  end,
}

targets.spans = {
  seeds = { "send orders:order", 'a "quote", \\, \0, é and \xFF', ("long "):rep(500) },
  check = function(bytes)
    local shown, otlp = require("moonpost.text").utf8(bytes), native.otlp
    local context, list =
      ("00-%s-%s-01\n%s\n"):format(("a"):rep(32), ("b"):rep(16), bytes), { "k", bytes, "n", -#bytes }
    local span =
      assert(json.decode(otlp.json_span(context, context, ',"attributes":[0', list, 1, 2, bytes, { context }), 64))
    assert(span.attributes[2].value.stringValue == shown and span.status.message == shown, "a text changed")
    assert(tonumber(span.attributes[3].value.intValue) == -#bytes, "a number changed")
    local binary, size = otlp.protobuf_span(context, context, "", list, 1, 2, bytes, { context }), 0
    local digits, rest = binary:match "^\x12([\x80-\xFF]*.)(.*)$"
    for index = #digits, 1, -1 do
      size = size << 7 | digits:byte(index) & 0x7F
    end
    assert(size == #rest and rest:sub(-#shown - 2) == shown .. "\x18\2", "a field has the wrong length")
  end,
}

targets.url = {
  seeds = { "amqps://user:p%40ss@[::1]:5671/%2F?heartbeat=5#top", "smtp://mail.example.org" },
  check = function(bytes)
    local url = parsed(native.parse_url(bytes))
    assert(not url or url.scheme and url.host and url.path, "a part is missing")
    assert(native.url_decode(native.url_encode(bytes)) == bytes, "the text changed")
  end,
}

targets.duration = {
  seeds = { "30s", "1.5h", "250ms", "3650d" },
  check = function(bytes)
    local duration = require "moonpost.duration"
    local seconds = parsed(duration.parse(bytes))
    assert(not seconds or duration.parse(duration.format(seconds)) == seconds, "the duration changed")
  end,
}

targets.cron = {
  seeds = { "0 * * * *", "*/5 9-17 1,15 jan-jun mon-fri", "0 0 29 2 *", "@daily" },
  check = function(bytes)
    local schedule = parsed(require("moonpost.timers.cron").parse(bytes))
    assert(not schedule or schedule:next(1700000000) > 1700000000, "the next tick is not ahead")
  end,
}

return targets
