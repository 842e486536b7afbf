local Check = require "moonpost.message.check"
local Envelope = require "moonpost.message.envelope"
local Headers = require "moonpost.message.headers"
local Parcel = require "moonpost.message.parcel"
local Workflow = require "moonpost.message.workflow"
local amqp = require("moonpost.native").amqp

local PROPERTIES = amqp.encode_properties { message_id = "42" }

describe("an outbox record", function()
  local envelope = { route = "r", exchange = "ex", routing_key = "k", properties = PROPERTIES, body = "{}", at = 1.001 }

  it("keeps format 1 byte for byte, and its time to the millisecond", function()
    local stored = "\1\0\0\0\0\0\3\xE9\1r\2ex\1k\0\0\0\0\0\0\0\5\0\x80\00242{}"
    assert.equal(stored, Envelope.write(envelope))
    local opened = Envelope.read(stored)
    assert.same({ "42", "r", "{}", 1.001, 0 }, { opened.id, opened.route, opened.body, opened.at, opened.attempts })
  end)

  it("keeps its bytes in a bundle, which ends with the sizes", function()
    local stored = Envelope.write(envelope)
    assert.equal(stored .. stored .. "\0\0\0\30\0\0\0\30", Envelope.write_bundle { envelope, envelope })
  end)

  it("is not written with a field that is missing, or that it could not give back", function()
    for name, value in pairs { route = ("r"):rep(256), exchange = 1, body = false, attempts = 256, at = -1 } do
      local bad = { exchange = "", routing_key = "", properties = PROPERTIES, body = "" }
      bad[name] = value or nil
      assert.error_matches(function()
        Envelope.write(bad)
      end, ("`%s` does not fit in a record"):format(name))
    end
  end)

  it("is refused when it is cut off before its body, or of another format", function()
    local stored = Envelope.write(envelope)
    for length = 0, #stored - 3 do
      assert.same({ nil, "the outbox record is corrupt" }, { Envelope.read(stored:sub(1, length)) })
    end
    assert.is_nil(Envelope.read("\2" .. stored:sub(2)))
  end)
end)

it("gives a plain message the properties that the codec would", function()
  for _, content_type in ipairs { "application/json", "text/plain", "application/octet-stream", "image/png" } do
    for _, id in ipairs { "1", ("é"):rep(127) .. "x" } do
      local expected = amqp.encode_properties { message_id = id, content_type = content_type, delivery_mode = 2 }
      assert.equal(expected, Headers.encode(id, content_type))
    end
  end
  assert.is_nil((Headers.encode(("x"):rep(256), "text/plain")))
end)

describe("the copy of a delivery", function()
  local function round_trip(properties)
    local copy =
      Headers.copy({ id = "42", routing_key = "order", round = 3, properties = properties, body = "body" }, "queue")
    assert.is_true(#copy.properties <= Headers.MAX_PROPERTIES)
    Headers.read(copy, 64)
    assert.same({ "42", "order", 3, "body" }, { copy.id, copy.routing_key, copy.round, copy.body })
    return copy
  end

  it("keeps each header's type, and drops what the broker would act on", function()
    local kept = { small = amqp.typed("b", 1), time = amqp.typed("T", 5) }
    local headers = { small = kept.small, time = kept.time, CC = { "other" }, ["x-death"] = { { count = 99 } } }
    local copy = round_trip(amqp.encode_properties { headers = headers, user_id = "ann", expiration = "1", type = "t" })
    assert.same(
      { headers = kept, message_id = "42", delivery_mode = 2, type = "t" },
      Headers.visible(amqp.decode_properties(copy.properties, true))
    )
  end)

  it("carries properties that fill a frame, or that cannot be read, in its body", function()
    local full = amqp.encode_properties { headers = { large = ("x"):rep(131000) } }
    assert.equal(full, round_trip(full).properties)
    assert.matches("the properties cannot be read", round_trip("\xFF\xFF").defect)
  end)

  it("takes a record or a check for damaged if it could not be written again", function()
    local function damaged(bytes)
      local from, to = bytes:find(string.pack(">d", 1.5), 1, true)
      return bytes:sub(1, from - 1) .. string.pack(">d", math.huge) .. bytes:sub(to + 1)
    end
    local plan = { after = { 60 }, expect = { "crm.all" }, other = 1.5 }
    local envelope = { route = "r", id = "i", exchange = "", routing_key = "k", check = plan }
    envelope.properties, envelope.body = Parcel.PROPERTIES, ""
    assert.truthy(Envelope.read(Envelope.write(envelope)))
    assert.is_nil((Envelope.read(damaged(Envelope.write(envelope)))))
    assert.truthy(Check.read(Check.write(envelope, 1)))
    assert.is_nil((Check.read(damaged(Check.write(envelope, 1)))))
  end)
end)

describe("a workflow's record", function()
  local journal = {
    { kind = "step", name = "nothing", at = 1.5, result = "null" },
    { kind = "step", name = "reserve", at = 2, result = '{"n":1}', undoable = true },
    { kind = "sleep", name = "rest", at = 3, token = "abcd", ended = 4, answer = "t", tried = true },
    { kind = "gather", name = "all", at = 5, token = "efgh", count = 100000, ended = 6, answer = "g" },
    { kind = "wait", name = "payment", at = 7, token = "\0\1\2\3", key = "a key", events = { "paid", "cancelled" } },
  }
  local delivery = { id = "42", routing_key = "k", properties = PROPERTIES, body = "{}" }

  it("gives back every kind of entry, and the message", function()
    local rare = { id = "other", name = "named", round = 2, copied = true, routing_key = "k", properties = PROPERTIES }
    rare.body = ""
    for _, given in ipairs { delivery, rare } do
      local workflow = Workflow.read(Workflow.write(given, journal, "seed"))
      assert.same({ journal, "seed" }, { workflow.journal, workflow.seed })
      local restored = Workflow.delivery(workflow, 10)
      for _, field in ipairs { "id", "name", "round", "copied", "routing_key", "properties", "body" } do
        assert.equal(given[field], restored[field], field)
      end
    end
  end)

  it("is read anew once it has changed, and refused when it is cut short", function()
    local record = Workflow.write(delivery, journal)
    local earlier = Workflow.read(record)
    assert.equal(earlier, Workflow.read(record, earlier))
    assert.equal(3, #Workflow.read(Workflow.write(delivery, { table.unpack(journal, 1, 3) }), earlier).journal)
    for size = 0, #record - #delivery.body - 1 do
      assert.is_nil(Workflow.read(record:sub(1, size), earlier))
    end
  end)
end)
