local Collector = require "moonpost.testing.collector"
local guard = require "moonpost.app.guard"
local json = require("moonpost.native").json
local moonpost = require "moonpost"
local overview = require "moonpost.operations.status"
local saga = require "spec.kit.saga"
local shop = require "spec.kit.shop"
local trace = require "moonpost.operations.trace"

local TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"

local function idle() end

local function start(handler, consumer, env)
  return shop.launch { app = shop.app(handler, consumer), spans = true, env = env }
end

local function in_worker(t, fn, ...)
  local arguments = { ... }
  return t:run(function()
    return fn(guard.scope().worker, table.unpack(arguments))
  end)
end

local function named(spans, name)
  local found = {}
  for _, span in ipairs(spans) do
    found[#found + 1] = span.name == name and span or nil
  end
  return found
end

-- Each span as "its parent's name > its own", with its error, in the order of their ends. All must be in one trace.
local function outline(spans)
  local names, lines = { [SPAN] = "caller" }, {}
  for _, span in ipairs(spans) do
    assert.equal(spans[1].trace_id, span.trace_id)
    assert.is_nil(names[span.span_id])
    names[span.span_id] = span.name
  end
  for index, span in ipairs(spans) do
    local parent = span.parent_id and assert(names[span.parent_id], "a parent is missing") .. " > " or ""
    lines[index] = parent .. span.name .. (span.error and " !" .. span.attributes["error.type"] or "")
  end
  return lines
end

describe("spans", function()
  it("make one trace of an order, through retries, steps, calls, a replay and the next message", function()
    local t = start(function(msg)
      msg:step("charge", function()
        moonpost.http.post "https://pay.test/charge"
      end)
      moonpost.sql.execute("UPDATE orders SET paid = ?", true)
      moonpost.mail.send { to = "ann@example.org", text = "thanks" }
      moonpost.redis.call("GET", "a")
      msg:send("done", {})
    end, { retry = { "10s" } })
    t.http:stub("POST", "https://pay.test/charge", { status = 500 }, { fail = "reset" }, { delay = "2s" })
    t.sql:stub("UPDATE orders", { count = 1 })
    t.mail:stub "*"
    local id = t:send("order", {})
    t:advance "10s"
    t:replay("work", id)
    t:advance "2s"
    local spans = t:spans()
    local database = spans[10].attributes["db.namespace"]
    assert.same({
      "send orders:order",
      "step charge > POST !500",
      "process shop.work > step charge !http_status",
      "send orders:order > process shop.work !http_status",
      "step charge > POST !unavailable",
      "process shop.work > step charge !unavailable",
      "send orders:order > process shop.work !unavailable",
      "step charge > POST",
      "process shop.work > step charge",
      "process shop.work > UPDATE " .. database,
      "process shop.work > send mail",
      "process shop.work > GET",
      "process shop.work > send orders:done",
      "send orders:order > process shop.work",
      "send orders:done > process shop.next",
    }, outline(spans))
    assert.same(
      { "producer", "client", "internal", "consumer" },
      { spans[1].kind, spans[2].kind, spans[3].kind, spans[4].kind }
    )
    assert.near(2, spans[14].seconds, 0.01)
    assert.same({
      ["messaging.system"] = "rabbitmq",
      ["messaging.operation.name"] = "process",
      ["messaging.operation.type"] = "process",
      ["messaging.destination.name"] = "orders:order:shop.work",
      ["messaging.destination.template"] = "shop.work",
      ["messaging.rabbitmq.destination.routing_key"] = "order",
      ["messaging.rabbitmq.message.delivery_tag"] = 3,
      ["messaging.message.id"] = id,
      ["moonpost.consumer"] = "work",
      ["moonpost.release"] = t.fleet.members[1].worker.generation.release,
      ["moonpost.attempt"] = 1,
      ["moonpost.round"] = 1,
      ["moonpost.outcome"] = "done",
    }, spans[14].attributes)
    assert.equal(("00-%s-%s-01"):format(spans[8].trace_id, spans[8].span_id), t.http.requests[3].headers.traceparent)
    assert.equal("shop", spans[1].resource["service.name"])
  end)

  it("join the sender's trace, and pass its state and baggage on", function()
    local t = start(function(msg)
      msg:reply {}
    end)
    local headers = { traceparent = ("00-%s-%s-01"):format(TRACE, SPAN), tracestate = "v=1", baggage = "a=1" }
    t:publish {
      exchange = "orders",
      routing_key = "order",
      data = {},
      headers = headers,
      properties = { reply_to = "me" },
    }
    local spans, reply = t:spans(), t:replies("me")[1]
    assert.same({ "process shop.work > send", "caller > process shop.work" }, outline(spans))
    assert.same({ TRACE, "v=1" }, { spans[2].trace_id, spans[2].trace_state })
    headers.traceparent = ("00-%s-%s-01"):format(TRACE, spans[1].span_id)
    assert.same(headers, reply.headers)
  end)

  it("keep a message that brings no trace in one, which the log and `trace` name", function()
    local t = start(function(msg)
      moonpost.log.info "handling"
      return msg.attempt == 3 or error "not yet"
    end, { trace = true })
    t:publish { exchange = "orders", routing_key = "order", data = {}, id = "1", headers = { baggage = "a=1" } }
    t:advance "70s"
    local spans, lines = t:spans(), 0
    assert.same({ "process shop.work !_OTHER", "process shop.work !_OTHER", "process shop.work" }, outline(spans))
    assert.matches("^_OTHER at .*spans_spec.lua:%d+$", spans[1].error)
    for _, entry in ipairs(t.logs) do
      lines = lines + (entry.trace_id == spans[1].trace_id and 1 or 0)
    end
    assert.equal(5, lines)
    assert.same({ spans[1].trace_id }, in_worker(t, trace.read, "1").trace_ids)
  end)

  it("go through the outbox, a delay and a key's line, and `trace` finds them in records", function()
    local t = start(function(msg)
      return msg.id == "bad" and msg:reject() or nil
    end, { ordered = true })
    t:down "rabbitmq"
    t:send("order", {}, { id = "late", delay = "1m", key = "k" })
    local late = t:spans()[1].trace_id
    assert.same({ late }, in_worker(t, trace.read, "late").trace_ids)
    t:up "rabbitmq"
    t:advance "70s"
    assert.same({ "send orders:order", "send orders:order > process shop.work" }, outline(t:spans()))
    t:send("order", {}, { id = "bad" })
    assert.same({ t:spans()[3].trace_id }, in_worker(t, trace.read, "bad").trace_ids)
  end)

  it("end with a handler that is stopped, and with a send that is not accepted", function()
    local t = start(function(msg)
      msg:step("slow", function()
        moonpost.http.get "https://api.test/"
      end)
    end, { timeout = "1s", retry = {} })
    t.http:stub("GET", "https://api.test/", { fail = "stall" })
    t:send("order", {})
    t:advance "1s"
    assert.same({
      "send orders:order",
      "step slow > GET !timeout",
      "process shop.work > step slow !timeout",
      "send orders:order > process shop.work !timeout",
    }, outline(t:spans()))
    t:down "redis"
    assert.is_false((pcall(t.send, t, "order", {})))
    assert.equal("unavailable", t:spans()[5].error)
  end)

  it("take a deferral for no error, and leave out the sends of an attempt that did not commit", function()
    local runs = 0
    local t = start(function(msg)
      runs = runs + 1
      msg:send("done", {})
      return runs == 1 and msg:defer "5s" or nil
    end)
    t:send("order", {})
    t:advance "7s"
    local attempts = named(t:spans(), "process shop.work")
    assert.same({ "deferred" }, { attempts[1].attributes["moonpost.outcome"], attempts[1].error })
    assert.same({ 2, 1 }, { #attempts, #named(t:spans(), "send orders:done") })
  end)

  it("keep each message of a batch in its trace, with a link to the list's", function()
    local t = start(function()
      moonpost.http.get "https://api.test/"
    end, { batch = { size = 2, wait = "1s" } })
    t.http:stub("GET", "https://api.test/")
    t:send("order", {})
    t:send("order", {})
    local sends, call = named(t:spans(), "send orders:order"), named(t:spans(), "GET")[1]
    local first, list, second = table.unpack(named(t:spans(), "process shop.work"))
    assert.same({ sends[1].span_id, sends[2].span_id }, { first.parent_id, second.parent_id })
    assert.same({ list.span_id, 2 }, { call.parent_id, list.attributes["messaging.batch.message_count"] })
    assert.same({ first.span_id, second.span_id }, { list.links[1].span_id, list.links[2].span_id })
    assert.same({ { trace_id = list.trace_id, span_id = list.span_id } }, second.links)
  end)

  it("show no body, SQL value, address, key or credential, even from an error", function()
    local t = start(function(msg)
      pcall(
        moonpost.http.post,
        "https://u:SECRET@api.test/SECRET?a=SECRET",
        { json = msg.data, auth = { bearer = "SECRET" } }
      )
      pcall(
        moonpost.sql.query,
        "SELECT 'SECRET', 31337, $$SECRET$$ /* SECRET */ FROM \"t1\" WHERE a = $1 -- SECRET",
        "SECRET"
      )
      pcall(moonpost.mail.send, { to = "SECRET@example.org", subject = "SECRET", text = "SECRET" })
      pcall(moonpost.redis.call, "SET", "SECRET", "SECRET")
      error("bad order " .. msg.body)
    end)
    t.http:stub("POST", "*", { status = 400, body = "SECRET" })
    t.sql:stub("SELECT", { error = "duplicate SECRET" })
    t.mail:stub "*"
    t:send("order", { card = "SECRET" }, { key = "SECRET", headers = { token = "SECRET", baggage = "a=SECRET" } })
    local spans = t:spans()
    assert.equal(6, #spans)
    assert.is_nil(json.encode(spans):find "SECRET")
    assert.equal("https://api.test/REDACTED", spans[2].attributes["url.full"])
    assert.equal('SELECT ?, ?, ? FROM "t1" WHERE a = $1', spans[3].attributes["db.query.text"])
  end)

  it("stay in one trace through a crash, and show a transaction as a step", function()
    local t = start(function(msg)
      msg:transaction("book", function(tx)
        tx.execute "UPDATE accounts SET n = 1"
        msg:send("done", {})
      end)
    end)
    t.sql:stub "UPDATE accounts"
    t:send("order", {})
    t:drain()
    local lines = table.concat(outline(t:spans()), "\n")
    assert.matches("step book > UPDATE.*> COMMIT.*process shop.work > step book", lines)
    assert.matches("step book > send orders:done.*send orders:done > process shop.next", lines)
    local before = #t:spans()
    t:crash { consumer = "work", step = "book", at = "unrecorded" }
    t:send("order", {})
    t:advance "1m"
    local after = { table.unpack(t:spans(), before + 1) }
    for _, span in ipairs(after) do
      assert.equal(after[1].trace_id, span.trace_id)
    end
    assert.same({ 1, 1 }, { #named(after, "process shop.work"), #named(after, "process shop.next") })
  end)

  it("take in the hooks that a message leads to, its resend, and the replay of a send", function()
    local function call()
      moonpost.http.get "https://api.test/"
      return {}
    end
    local route = { exchange = "orders", delivery = "check", check_after = { "1m", "1m" }, resend = call }
    route.expect = { "crm.contacts" }
    local t = shop.launch { app = shop.app(idle, nil, { routes = { order = route }, on_failed = call }), spans = true }
    t.http:stub("GET", "https://api.test/")
    local id = t:send("order", {})
    t:advance "3m"
    t:replay("order", id)
    assert.same({
      "send orders:order",
      "send orders:order > process shop.work",
      "send orders:order > GET", -- At each of the two checks,
      "send orders:order > GET",
      "send orders:order > GET", -- and for the failure.
    }, outline(t:spans()))
    assert.equal(3, #t:sent "order")
    for _, sent in ipairs(t:sent "order") do
      assert.equal(t:sent("order")[1].headers.traceparent, sent.headers.traceparent)
    end
  end)

  it("start a new trace at a webhook, unless it lists `traceparent`", function()
    local function verify()
      return true
    end
    local hooks = { a = { route = "order", verify = verify } }
    hooks.b = { route = "order", verify = verify, headers = { "traceparent" } }
    local t = shop.launch { app = shop.app(idle, nil, { webhooks = hooks }), spans = true }
    for _, name in ipairs { "a", "b" } do
      t:webhook(name, { body = "{}", headers = { traceparent = ("00-%s-%s-01"):format(TRACE, SPAN) } })
      t:drain()
    end
    local spans = t:spans()
    assert.same({ "send orders:order", "send orders:order > process shop.work" }, outline { spans[1], spans[2] })
    assert.same({ "caller > send orders:order", "caller > process shop.work" }, outline { spans[3], spans[4] })
  end)

  it("show a canary's failed run, and then that of the old code", function()
    local t = start(idle)
    t:canary(shop.app(error, nil, { release = "v2" }), { share = "99%" })
    t:send("order", {})
    local _, new, old = table.unpack(t:spans())
    assert.equal(3, #outline(t:spans()))
    assert.same({ "excused", "done" }, { new.attributes["moonpost.outcome"], old.attributes["moonpost.outcome"] })
    assert.matches("v2", new.attributes["moonpost.release"])
    assert.not_matches("v2", old.attributes["moonpost.release"])
  end)

  it("name the release that made them", function()
    local t = start(idle)
    t:send("order", {})
    t:drain()
    t:reload(shop.app(idle, nil, { release = "v2" }))
    t:send("order", {})
    local labelled = {}
    for index, span in ipairs(t:spans()) do
      labelled[index] = span.attributes["moonpost.release"]:find "v2" ~= nil
    end
    assert.same({ false, false, true, true }, labelled)
  end)
end)

describe("the spans of a workflow", function()
  local function checkout(msg)
    msg:step("reserve", idle, { undo = idle })
    msg:send("done", {})
    msg:wait("payment", { event = "paid", key = "A", timeout = "30m" })
    msg:gather("pack", "item", { 1, 2 })
    msg:sleep("settle", "3d")
    msg:undo()
  end

  local function run(consumer, place)
    local app = saga.app(checkout, consumer, nil, function(msg)
      return msg.data == 1 or msg.attempt == 2
    end)
    local t = shop.launch { app = app, spans = true, workers = 2 }
    place(t)
    t:advance "1m"
    t:send("paid", { order = "A" })
    t:advance "4d"
    local spans, payment = {}, named(t:spans(), "send payments:paid")[1]
    for _, span in ipairs(t:spans()) do
      spans[#spans + 1] = span ~= payment and span or nil
    end
    return spans, payment
  end

  for title, consumer in pairs { ["a plain one"] = {}, ["one in a key's line"] = { ordered = true } } do
    it("are one trace through waits, items and undos, with a link to the event: " .. title, function()
      local spans, payment = run(consumer, function(t)
        saga.order(t, "A", { key = "k" })
      end)
      local lines, runs = outline(spans), {}
      table.sort(lines)
      assert.same({
        "process shop.work > process shop.item",
        "process shop.work > process shop.item",
        "process shop.work > process shop.item !_OTHER",
        "process shop.work > send orders:done",
        "process shop.work > step reserve",
        "process shop.work > step undo: reserve",
        "send orders:done > process shop.next",
        "send orders:order",
        "send orders:order > process shop.work",
        "send orders:order > process shop.work",
        "send orders:order > process shop.work",
        "send orders:order > process shop.work",
      }, lines)
      for index, span in ipairs(named(spans, "process shop.work")) do
        runs[index] = { span.attributes["moonpost.outcome"], span.attributes["moonpost.wait"], span.links[1] }
        assert.is_true(index == 1 or span.attributes["messaging.rabbitmq.message.delivery_tag"] == nil)
      end
      assert.same({
        { "waiting", "payment" },
        { "waiting", "pack", { trace_id = payment.trace_id, span_id = payment.span_id } },
        { "waiting", "settle" },
        { "undone" },
      }, runs)
    end)
  end

  it("are one trace for a message that brought none", function()
    local spans = run({}, function(t)
      t:publish { exchange = "orders", routing_key = "order", data = {} }
    end)
    assert.equal(11, #outline(spans))
  end)
end)

describe("the sampler", function()
  it("takes a share of traces whole, and tells the next service of the others", function()
    for _, sampler in ipairs { "traceidratio", "parentbased_traceidratio" } do
      local t = start(function(msg)
        msg:send("done", {})
      end, nil, { OTEL_TRACES_SAMPLER = sampler, OTEL_TRACES_SAMPLER_ARG = "0.25" })
      t:run(function()
        for _ = 1, 100 do
          moonpost.send("order", {})
        end
      end)
      local counts, sampled, traces = {}, 0, {}
      for _, span in ipairs(t:spans()) do
        counts[span.trace_id] = (counts[span.trace_id] or 0) + 1
      end
      for _, sent in ipairs(t:sent "done") do
        local id, flags = sent.headers.traceparent:match "^00%-(%x+)%-%x+%-(%x%x)$"
        assert.same({ flags == "01" and 4 or nil, flags == "01" }, { counts[id], id:sub(19) >= "c" })
        assert.is_nil(traces[id])
        sampled, traces[id] = sampled + tonumber(flags), true
      end
      assert.near(25, sampled, 13)
    end
  end)

  it("follows the sender's flag only if it is based on the parent", function()
    for sampler, expected in pairs {
      always_on = { "01", "01" },
      ALWAYS_OFF = { "00", "00" },
      parentbased_always_on = { "00", "01" },
      parentbased_always_off = { "00", "01" },
    } do
      local t = start(function()
        moonpost.http.get "https://api.test/"
      end, nil, { OTEL_TRACES_SAMPLER = sampler })
      t.http:stub("GET", "https://api.test/")
      for index, flags in ipairs { "00", "01" } do
        local before, headers = #t:spans(), { traceparent = ("00-%s-%s-%s"):format(TRACE, SPAN, flags) }
        t:publish { exchange = "orders", routing_key = "order", data = {}, headers = headers }
        assert.equal(2 * tonumber(expected[index]), #t:spans() - before)
        assert.matches(
          "^00%-" .. TRACE .. "%-%x+%-" .. expected[index] .. "$",
          t.http.requests[index].headers.traceparent
        )
      end
    end
  end)
end)

describe("the export of spans", function()
  local URL = "http://otel.test:4318/v1/traces"

  local function exporting(env, ...)
    env.OTEL_EXPORTER_OTLP_ENDPOINT = env.OTEL_EXPORTER_OTLP_ENDPOINT or "http://otel.test:4318"
    env.OTEL_EXPORTER_OTLP_PROTOCOL = env.OTEL_EXPORTER_OTLP_PROTOCOL or "http/json"
    local t = shop.launch { app = shop.app(idle), env = env }
    t.http:stub("POST", "*", ...)
    return t
  end

  local function counts(t)
    local report = t.fleet.members[1].worker.spans:report()
    return { report.exported, report.queued, report.dropped }
  end

  local function troubles(t)
    t:advance "2s"
    local messages = {}
    for index, trouble in ipairs(in_worker(t, overview.read, 1).health.troubles) do
      messages[index] = trouble.message
    end
    return table.concat(messages, "\n")
  end

  it("follows the variables for endpoint, headers, service and resource", function()
    local t = exporting {
      OTEL_EXPORTER_OTLP_ENDPOINT = "https://otel.test/base/",
      OTEL_EXPORTER_OTLP_HEADERS = "unused=1",
      OTEL_EXPORTER_OTLP_TRACES_HEADERS = "Authorization=Basic%20YQ==, x-team = a+b,",
      OTEL_SERVICE_NAME = "billing",
      OTEL_RESOURCE_ATTRIBUTES = "service.name=unused,deployment.environment.name=a%2Cb",
    }
    t:send("order", {})
    t:advance "4s"
    assert.same({}, t.http.requests)
    t:advance "1s"
    local request, spans = t.http.requests[1], {}
    Collector.read(request.data, spans)
    local headers, resource = request.headers, spans[2].resource
    assert.equal("https://otel.test/base/v1/traces", request.url)
    assert.same(
      { "Basic YQ==", "a+b" },
      { headers.authorization, headers["x-team"], headers.unused, headers.traceparent }
    )
    assert.same({ "billing", "a,b" }, { resource["service.name"], resource["deployment.environment.name"] })

    t = exporting { OTEL_EXPORTER_OTLP_TRACES_ENDPOINT = "http://own.test", OTEL_BSP_MAX_EXPORT_BATCH_SIZE = "1" }
    t:send("order", {})
    t:drain()
    assert.same({ 2, "http://own.test/" }, { #t.http.requests, t.http.requests[1].url })
  end)

  it("is off without an endpoint, or when a variable says so, and adds no header then", function()
    for _, env in ipairs {
      { OTEL_EXPORTER_OTLP_ENDPOINT = "" },
      { OTEL_SDK_DISABLED = "TRUE" },
      { OTEL_TRACES_EXPORTER = "none" },
    } do
      local t = exporting(env)
      t:send("order", {})
      t:advance "10s"
      assert.same({ {}, {}, "" }, { t.http.requests, t:sent("order")[1].headers, troubles(t) })
    end
  end)

  it("reports a wrong variable without its secrets, and works on", function()
    for name, case in pairs {
      OTEL_EXPORTER_OTLP_ENDPOINT = { "u:SECRET@otel.test:4318", 'must begin with "http://"' },
      OTEL_EXPORTER_OTLP_PROTOCOL = { "grpc", '"http/protobuf" is used' },
      OTEL_EXPORTER_OTLP_HEADERS = { "Authorization: SECRET", "not a list" },
      OTEL_EXPORTER_OTLP_TRACES_HEADERS = { "a=SECRET%0D%0A", "line break" },
      OTEL_TRACES_SAMPLER = { "xray", '"parentbased_always_on" is used' },
      OTEL_BSP_MAX_QUEUE_SIZE = { "0", "16384 is used" },
      OTEL_BSP_SCHEDULE_DELAY = { "5s", "5000 is used" },
    } do
      local t = exporting { [name] = case[1] }
      local id, found = t:send("order", {}), troubles(t)
      assert.matches(name, found, 1, true)
      assert.matches(case[2], found, 1, true)
      assert.is_nil((found .. json.encode(t.logs)):find "SECRET")
      assert.equal("done", t:outcome("work", id).status)
    end
  end)

  it("tries again as the collector asks, and counts what it refuses or rejects", function()
    local t = exporting(
      {},
      { status = 503, headers = { ["Retry-After"] = 7 } },
      { fail = "reset" },
      { json = { partialSuccess = { rejectedSpans = "1" } } },
      { status = 400 }
    )
    t:send("order", {})
    t:advance "20s"
    assert.near(7, t.http.requests[2].time - t.http.requests[1].time, 0.01)
    assert.same({ 1, 0, 1 }, counts(t))
    assert.matches("has dropped 1 spans", troubles(t))
    t:send("order", {})
    t:advance "20s"
    assert.same({ 4, { 1, 0, 3 } }, { #t.http.requests, counts(t) })
    assert.matches("status 400", troubles(t))
  end)

  it("holds up no message while the collector is silent, keeps a bounded number, and recovers", function()
    local t = exporting({ OTEL_BSP_MAX_QUEUE_SIZE = "20", OTEL_BSP_MAX_EXPORT_BATCH_SIZE = "10" }, { fail = "stall" })
    local began = t:time()
    for id = 1, 50 do
      t:send("order", {}, { id = id })
    end
    t:drain()
    assert.same({ "done", began, { 0, 30, 70 } }, { t:outcome("work", 50).status, t:time(), counts(t) })
    t:advance "10s"
    assert.matches("no full reply within 10s", troubles(t))
    t.http:stub("POST", URL)
    t:advance "3m"
    assert.same({ { 30, 0, 70 }, "" }, { counts(t), troubles(t) })
  end)

  it("keeps no more than 16 MiB, however long the queue may be", function()
    local t = exporting({ OTEL_BSP_MAX_QUEUE_SIZE = "1000000" }, { fail = "stall" })
    in_worker(t, function(worker)
      for _ = 1, 40 do
        worker.tracer:start(worker.tracer:force(), nil, ("x"):rep(1 << 20), {}):finish()
      end
      assert.same({ 0, 16, 24 }, counts(t))
    end)
  end)

  it("ends with a clean stop, which a collector can delay only so long", function()
    for seconds, reply in pairs { [0] = {}, [0.001] = { fail = "refuse" }, [5] = { fail = "stall" } } do
      local t = exporting({ OTEL_EXPORTER_OTLP_PROTOCOL = "http/protobuf" }, reply)
      t:send("order", {})
      t:drain()
      local began = t:time()
      t.fleet:call(1, function(worker)
        worker:stop()
      end)
      assert.near(seconds, t:time() - began, 0.2)
      assert.equal(reply.fail and 0 or 2, counts(t)[1])
    end
  end)
end)
