local json = require "moonpost.api.json"
local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

-- Starts the shop with a handler that notes `{ id, data }`.
local function start(consumer, more)
  local seen = {}
  local t = shop.start(function(msg)
    seen[#seen + 1] = { msg.id, msg.data }
  end, consumer, more)
  return t, seen
end

local function publish(t, ...)
  for _, message in ipairs { ... } do
    message.exchange, message.routing_key = "orders", "order"
    t:publish(message)
    t:drain()
  end
end

describe("a consumer's envelope", function()
  local task = { task = "add", args = { 1 }, kwargs = { b = 2 } }
  local event = { specversion = "1.0", id = "a", source = "/shop", type = "paid", data = { n = 1 } }
  for title, case in pairs {
    ["Celery's protocol 2"] = { "celery", { headers = { task = "add", id = "a" }, body = '[[1],{"b":2},{}]' }, task },
    ["Celery's protocol 1"] = { "celery", { body = '{"task":"add","id":"a","args":[1],"kwargs":{"b":2}}' }, task },
    ["a structured CloudEvent"] = { "cloudevents", { data = event }, { n = 1 } },
    ["a CloudEvent with bytes"] = {
      "cloudevents",
      { data = { id = "a", source = "/", data_base64 = "AP8=" } },
      "\0\xFF",
    },
    ["a binary CloudEvent"] = {
      "cloudevents",
      { headers = { ["cloudEvents:id"] = "a", cloudEvents_source = "/" }, data = { id = "b" } },
      { id = "b" },
    },
    ["a binary CloudEvent of text"] = {
      "cloudevents",
      { headers = { ["ce-id"] = "a", ["ce-source"] = "/" }, body = "12", properties = { content_type = "text/plain" } },
      "12",
    },
    MassTransit = { "masstransit", { data = { messageId = "a", message = { n = 1 } } }, { n = 1 } },
    NServiceBus = { "nservicebus", { headers = { ["NServiceBus.MessageId"] = "a" }, body = "\xEF\xBB\xBF[1]" }, { 1 } },
  } do
    it(("gives the id and the data of %s, and drops its duplicate"):format(title), function()
      local t, seen = start { envelope = case[1] }
      publish(t, case[2], case[2])
      assert.same({ { "a", case[3] } }, seen)
      assert.equal(1, t:outcome("work", "a").duplicates)
    end)
  end

  it("tells apart CloudEvents that share an id and not a source", function()
    local sources = {}
    local t = shop.start(function(msg)
      sources[#sources + 1] = msg.envelope.source
    end, { envelope = "cloudevents" })
    publish(t, { data = event }, { data = { id = "a", source = "/other" } }, { data = event })
    assert.same({ "/shop", "/other" }, sources)
  end)

  it("keeps the id and the steps through a retry, a failure and a replay", function()
    local charges, broken = 0, true
    local t = shop.start(function(msg)
      msg:step("charge", function()
        charges = charges + msg.data.n
      end)
      assert(not broken)
    end, { envelope = "cloudevents" })
    publish(t, { data = event })
    t:advance "2m"
    broken = false
    t:replay("work", "a")
    t:drain()
    assert.same({ "done", 1, {} }, { t:outcome("work", "a").status, charges, t:failed() })
  end)

  it("rejects an event whose bytes are not base64, under its id", function()
    local t = start { envelope = "cloudevents" }
    publish(t, { data = { id = "a", source = "/", data_base64 = "no!" } })
    assert.matches("not base64", t:outcome("work", "a").error)
  end)

  it("yields to the consumer's own id function", function()
    local t, seen = start {
      envelope = "masstransit",
      id = function(msg)
        return msg.data.n
      end,
    }
    publish(t, { data = { messageId = "a", message = { n = 7 } } }, { data = { messageId = "b", message = { n = 7 } } })
    assert.same({ { "7", { n = 7 } } }, seen)
  end)

  local names =
    { celery = "Celery", cloudevents = "CloudEvent", masstransit = "MassTransit", nservicebus = "NServiceBus" }
  for name, words in pairs(names) do
    it("rejects what does not come from " .. name, function()
      local t, seen = start { envelope = name }
      publish(t, { id = "1", data = { n = 1 } }, { id = "2", body = "5" })
      assert.same({ {}, 2 }, { seen, #t:failed() })
      for _, failure in ipairs(t:failed()) do
        assert.matches("^rejected: it is no.*" .. words, failure.error)
      end
    end)
  end
end)

describe("exact numbers", function()
  it("keep the sender's digits of all but 64-bit integers", function()
    local t, seen = start { numbers = "exact" }
    publish(t, { id = "1", body = "[18446744073709551615,12345678901234567.89,10.50,-7]" })
    assert.same({ "18446744073709551615", "12345678901234567.89", "10.50", -7 }, seen[1][2])
    assert.same({ "1e2" }, json.decode("[1e2]", { numbers = "exact" }))
  end)

  it("are advised where an integer does not fit", function()
    local t = start()
    publish(t, { id = "1", body = "[18446744073709551615]" })
    assert.matches('numbers = "exact"', t:outcome("work", "1").error)
  end)
end)

describe("a consumer's decode", function()
  local function decode(msg)
    if msg.body == "loop" then
      return msg.data
    elseif msg.body == "away" then
      moonpost.http.get "http://registry.test/schema"
    end
    return { name = assert(msg.content:match "^<n>(.*)</n>$", "no <n>") }
  end

  it("replaces JSON, and rejects what it cannot read", function()
    local t, seen = start { decode = decode }
    publish(t, { id = "1", body = "<n>Zo\xEB</n>", properties = { content_type = "text/xml; charset=latin1" } })
    publish(t, { id = "2", body = "{}" }, { id = "3", body = "loop" })
    assert.same({ { "1", { name = "Zoë" } } }, seen)
    assert.same({ "failed", 1, 1 }, shop.outcome(t, "2"))
    assert.matches("`decode` failed: .*no <n>", t:outcome("work", "2").error)
    assert.matches("read msg.content", t:outcome("work", "3").error)
  end)

  it("is tried again if a server that it asks fails", function()
    local t = start { decode = decode }
    t.http:stub("GET", "http://registry.test/schema", { status = 503 })
    publish(t, { id = "1", body = "away" })
    assert.equal("retrying", t:outcome("work", "1").status)
  end)
end)

describe("validate", function()
  local function validate(data)
    if data.spin then
      repeat
      until false
    elseif data.total == 0 then
      return false, "the total is zero"
    elseif not data.free then
      return data.total and data.total > 0
    end
  end

  it("on a consumer rejects before the handler runs, although that never reads the data", function()
    local runs = {}
    local t = shop.start(function(msg)
      runs[#runs + 1] = msg.id
    end, { validate = validate })
    for id, body in ipairs { '{"total":1}', '{"free":true}', '{"total":0}', "{}", '{"total":"x"}', "<>" } do
      publish(t, { id = id, body = body })
    end
    assert.same({ "1", "2" }, runs)
    for id, words in pairs { [3] = "the total is zero", [4] = "not valid", [5] = "compare", [6] = "not JSON" } do
      assert.equal("failed", t:outcome("work", id).status)
      assert.matches("rejected: .*" .. words, t:outcome("work", id).error)
    end
  end)

  it("on a consumer leaves a handler's `nil, err` a failure", function()
    local t = shop.start(function()
      return nil, "not now"
    end, { validate = validate })
    publish(t, { id = "1", data = { total = 1 } })
    assert.same({ "retrying", 1, 1 }, shop.outcome(t, "1"))
  end)

  it("on a route refuses a table, JSON text and a staged send, and is stopped if it spins", function()
    local routes = { order = { exchange = "orders" }, done = { exchange = "orders", validate = validate } }
    local t = shop.start(function(msg)
      msg:send("done", {})
    end, nil, { routes = routes, limits = { cpu = "100ms" } })
    local function refusal(data)
      local _, err = pcall(t.send, t, "done", data)
      assert.equal("invalid", err.code)
      return err.message
    end
    assert.matches('route "done" refuses the data: the total is zero', refusal { total = 0 })
    assert.matches("the total is zero", refusal '{"total":0}')
    assert.matches("not valid", refusal "")
    assert.matches("used the CPU", refusal { spin = true })
    t:send("done", '{"total":1}')
    t:send("order", {}, { id = "1" })
    t:drain()
    assert.matches("refuses the data", t:outcome("work", "1").error)
    assert.equal(1, #t:sent "done")
  end)

  it("on a route fails a row of a message table alone, and waits for the data of a transaction", function()
    local checked = { exchange = "orders", delivery = "check", resend = function() end, validate = validate }
    local routes = { order = { exchange = "orders", validate = validate }, done = checked }
    local t = start(nil, { routes = routes, tables = { orders = {} } })
    t.sql:insert { route = "order", body = { total = 0 }, id = "bad" }
    t.sql:insert { route = "order", body = { total = 1 }, id = "good" }
    t:run(function()
      moonpost.transaction("done", "1", function()
        return { total = 1 }
      end)
    end)
    t:advance "2s"
    assert.same({ 1, "good", 1 }, { #t:sent "order", t:sent("order")[1].id, #t:sent "done" })
    assert.matches("the total is zero", t:failed()[1].error)
  end)
end)
