local native = require "moonpost.native"
local same = require "spec.host.same"
local support = require "spec.support"
local wire = require "spec.host.wire"

local amqp, json, typed = native.amqp, native.json, native.amqp.typed

-- Each kind's bytes, its plain value and, where that would be written otherwise, its exact one.
local KINDS = {
  { "t\1", true },
  { "b\128", -128, -128 },
  { "B\255", 255, 255 },
  { "s\128\0", -32768, -32768 },
  { "u\255\255", 65535, 65535 },
  { "I\128\0\0\0", -2147483648, -2147483648 },
  { "i\255\255\255\255", 4294967295, 4294967295 },
  { "l\128\0\0\0\0\0\0\1", math.mininteger + 1 },
  { "L\128\0\0\0\0\0\0\0", 2.0 ^ 63, math.mininteger },
  { "f\63\192\0\0", 1.5, 1.5 },
  { "d" .. string.pack(">d", 0.1), 0.1 },
  { "D\2\0\0\78\31", 199.99, { 19999, 2 } },
  { "S\0\0\0\2a\0", "a\0" },
  { "x\0\0\0\1\255", "\255", "\255" },
  { "T\0\0\0\0\101\83\241\0", 1700000000, 1700000000 },
  { "A\0\0\0\3t\0V", json.array { false, json.null } },
  { "A\0\0\0\0", json.array() },
  { "F\0\0\0\8\1at\1\1bt\0", { a = true, b = false } },
  { "F\0\0\0\0", {} },
  { "V", json.null },
}

local function refusal(result, reason)
  assert.is_nil(result)
  return reason
end

describe("AMQP properties", function()
  for _, case in ipairs(KINDS) do
    local kind = case[1]:sub(1, 1)
    it(("read and write a header of kind %s in %d bytes"):format(kind, #case[1]), function()
      local bytes = wire.headers(wire.table("h", case[1]))
      local exact = amqp.decode_properties(bytes, true)
      assert.is_true(same(case[2], amqp.decode_properties(bytes).headers.h))
      assert.is_true(same(case[3] and typed(kind, case[3]) or case[2], exact.headers.h))
      assert.equal(bytes, amqp.encode_properties(exact))
    end)
  end

  it("pass through a real broker unchanged", function()
    local client, queue, headers = support.amqp(), support.name(), {}
    for index, case in ipairs(KINDS) do
      -- Brokers disagree on what "L" is.
      headers["h" .. index] = case[1]:find "^[^L]" and amqp.decode_table(wire.table("h", case[1])).h
    end
    local properties = { headers = headers, delivery_mode = 2, priority = 3, timestamp = 1700000000 }
    properties.expiration, properties.user_id = "600000", "guest"
    for name in ("content_type content_encoding correlation_id reply_to message_id type app_id"):gmatch "%S+" do
      properties[name] = name
    end
    client:call("queue.declare", { queue = queue, exclusive = true })
    assert.is_true(client:publish("", queue, "", properties))
    assert.is_true(same(properties, client:get(queue).properties))
  end)

  it("name what cannot be written", function()
    local function header(value)
      return refusal(amqp.encode_properties { headers = { h = value } })
    end
    local long = ("k"):rep(256)
    assert.truthy(amqp.encode_properties { message_id = long:sub(2), headers = { [long:sub(2)] = 1 } })
    assert.equal(
      "message_id: is 256 bytes long, and AMQP allows 255",
      refusal(amqp.encode_properties { message_id = long })
    )
    assert.matches("^headers.h.k+: the name is 256 bytes long", header { [long] = 1 })
    assert.equal("headers.h[1]: a header cannot hold a function", header { print })
    assert.equal("headers.h: must be an integer from 0 to 255", header(typed("B", 256)))
    assert.matches("must be a list", header(typed("A", { a = 1 })))
    assert.matches("32%-bit float", header(typed("f", 1e300)))
    for _, value in ipairs { math.huge, 0 / 0, typed("f", -math.huge), { typed("d", 0 / 0) } } do
      assert.matches("infinite or not a number", header(value))
    end
    assert.matches("keys 1 to n", header { 1, nil, 3 })
    assert.matches("string keys", refusal(amqp.encode_properties { headers = { "a" } }))
    assert.matches("^priority: must be an integer", refusal(amqp.encode_properties { priority = "1" }))
    assert.has_error(function()
      typed("q", 1)
    end)
  end)

  it("limit nesting before rabbitmq-c recurses", function()
    local deepest = amqp.decode_properties(wire.headers(wire.nested(64)))
    assert.equal(wire.headers(wire.nested(64)), amqp.encode_properties(deepest))
    assert.matches("more than 64 deep", refusal(amqp.encode_properties { headers = { k = deepest.headers } }))
    assert.matches("more than 64 deep", refusal(amqp.decode_properties(wire.headers(wire.nested(65)))))
    assert.truthy(amqp.decode_properties(wire.headers(wire.nested(65)), false, 65))
    assert.matches("more than 1000 deep", refusal(amqp.decode_table(wire.nested(140000))))
  end)

  it("refuse bytes that are cut off anywhere, or of an unknown kind", function()
    local bytes = amqp.encode_properties { headers = { a = { 1, "two" } }, message_id = "id", timestamp = 1 }
    for length = 0, #bytes - 1 do
      assert.matches("cut off", refusal(amqp.decode_properties(bytes:sub(1, length))))
      assert.is_true((select(2, amqp.peek(bytes:sub(1, length)))))
    end
    assert.matches("not AMQP", refusal(amqp.decode_properties(wire.headers(wire.table("h", "?")))))
    assert.matches("not AMQP", refusal(amqp.decode_table(wire.table("h", "V") .. "more")))
  end)

  it("show their id, and whether there is more to know, without being decoded", function()
    local function peek(properties)
      return { amqp.peek(amqp.encode_properties(properties)) }
    end
    assert.same({ nil, false }, peek {})
    assert.same({ "id", false }, peek { content_type = "text/plain", headers = {}, priority = 0, message_id = "id" })
    assert.same({ nil, true }, peek { priority = 1 })
    assert.same({ "id", true }, peek { headers = { a = 1 }, message_id = "id" })
    local parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    assert.same({ nil, false, parent, false }, peek { headers = { traceparent = parent } })
    assert.is_true(peek({ headers = { traceparent = parent:sub(1, -2) .. "0" } })[4])
    assert.same({ nil, true }, peek { headers = { traceparent = parent:upper() } })
    assert.same({ nil, true }, peek { headers = { traceparent = parent, baggage = "a=1" } })
    assert.same({ "", true }, peek { content_encoding = "gzip", message_id = "" })
  end)

  it("hold a table of any size", function()
    local fields = { body = ("\0\255"):rep(4e6), round = 1 }
    assert.is_true(same(fields, amqp.decode_table(amqp.encode_table(fields))))
  end)

  it("give back any headers that were written", function()
    math.randomseed(20240608)
    local function bytes()
      return string.pack("jj", math.random(0), math.random(0)):sub(1, math.random(0, 16))
    end
    local function value(depth, choice)
      local number = math.random(0)
      local leaves = { bytes(), number, string.unpack("d", string.pack("j", number)), number > 0, json.null }
      leaves[6] = ({ typed("x", bytes()), typed("T", number), typed("s", number % 65536 - 32768) })[math.random(3)]
      choice = choice or math.random(#leaves + (depth < 4 and 4 or 0))
      local made = choice % 2 == 0 and json.array() or {}
      for index = 1, choice > #leaves and math.random(0, 5) or 0 do
        made[choice % 2 == 0 and index or bytes()] = value(depth + 1)
      end
      return choice > #leaves and made or leaves[choice]
    end
    for round = 1, 1000 do
      local properties = { headers = value(0, 7), message_id = bytes() }
      assert(same(properties, amqp.decode_properties(assert(amqp.encode_properties(properties)), true)), round)
    end
  end)
end)
