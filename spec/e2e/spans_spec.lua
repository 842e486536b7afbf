local Collector = require "moonpost.testing.collector"
local Process = require "spec.support.process"
local Shop = require "spec.e2e.shop"
local admin = require "spec.support.admin"
local certificates = require "spec.support.certificates"
local databases = require "spec.support.databases"
local json = require("moonpost.native").json
local outside = require "spec.support.outside"
local scratch = require "spec.support.scratch"
local support = require "spec.support"

local TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"

-- What a collector has received, as OpenTelemetry's own definitions read it.
local function decoded(collector)
  local requests = collector:received "/v1/traces"
  local file = scratch.write(scratch.folder() .. "/requests.json", json.encode(requests))
  local result = Process.run(
    { "node", "spec/e2e/otlp.cjs", file },
    { env = { NODE_PATH = "build/tools/otlp/node_modules" } }
  )
  assert(result.status == 0, result.stderr)
  local spans = {}
  for _, export in ipairs(json.decode(result.stdout)) do
    Collector.read(export, spans)
  end
  return spans
end

-- Each span as "its parent's name > its own", with its error, sorted. All must be in the caller's trace.
local function outline(spans)
  local names, lines = { [SPAN] = "caller" }, {}
  for _, span in ipairs(spans) do
    assert.same({ TRACE, "v=1" }, { span.trace_id, span.trace_state })
    names[span.span_id] = span.name:match "^%S+"
  end
  for index, span in ipairs(spans) do
    local failure = span.error and " !" .. span.attributes["error.type"] or ""
    lines[index] = ("%s > %s%s"):format(names[span.parent_id], names[span.span_id], failure)
  end
  table.sort(lines)
  return lines
end

describe("spans", function()
  for protocol, dialect in pairs { ["http/protobuf"] = "postgres", ["http/json"] = "mysql" } do
    it("follow an order from a message table to its replay, and go as " .. protocol .. " on a clean stop", function()
      local collector, web, smtp, db = outside.http "server", outside.http(), outside.smtp(), databases.new(dialect)
      local shop = Shop.new {
        app = 'tables = { orders = { poll = "20ms" } },',
        consumer = 'retry = { "50ms" },',
        handler = ([[
          msg:step("charge 月", function()
            moonpost.http.post("%s/SECRET?status=500&times=2", { json = msg.data, auth = { bearer = "SECRET" } })
          end)
          moonpost.sql.query("SELECT 'SECRET', ?", msg.data.card)
          moonpost.mail.send { to = "SECRET@example.org", text = msg.data.card }
        ]]):format(web.url),
        env = {
          MOONPOST_SQL_URL = db.url,
          MOONPOST_SMTP_URL = smtp.url,
          OTEL_EXPORTER_OTLP_ENDPOINT = collector.url,
          OTEL_EXPORTER_OTLP_CERTIFICATE = certificates().server.ca,
          OTEL_EXPORTER_OTLP_HEADERS = "x-token=SECRET",
          OTEL_EXPORTER_OTLP_PROTOCOL = protocol,
          OTEL_RESOURCE_ATTRIBUTES = "team=" .. ("月"):rep(100),
          OTEL_BSP_SCHEDULE_DELAY = "600000",
        },
      }
      shop:ok("schema", "--apply")
      local worker, began = shop:start(), os.time()
      local headers = { traceparent = ("00-%s-%s-01"):format(TRACE, SPAN), tracestate = "v=1", baggage = "a=SECRET" }
      local insert = "INSERT INTO moonpost_messages (id, route, headers, body) VALUES ('1', 'job', ?, ?)"
      db:query(insert, json.encode(headers), '{"card":"SECRET"}')
      shop:failures(1)
      assert.matches("trace id%s+" .. TRACE, shop:ok("trace", "1").stdout)
      shop:ok("failed", "replay", "--all")
      shop:expect("done", { "1" })
      assert.same({}, collector:received())
      shop:finish(worker)

      local spans = decoded(collector)
      assert.same({
        "caller > process",
        "caller > process !http_status",
        "caller > process !http_status",
        "caller > send",
        "process > RPUSH",
        "process > RPUSH",
        "process > RPUSH",
        "process > SELECT",
        "process > send",
        "process > step",
        "process > step !http_status",
        "process > step !http_status",
        "step > POST",
        "step > POST !500",
        "step > POST !500",
      }, outline(spans))
      assert.is_nil(json.encode(spans):find "SECRET")
      assert.near(began, spans[1].began, 60)
      assert.same({ shop.name, ("月"):rep(100) }, { spans[1].resource["service.name"], spans[1].resource.team })
      assert.same({ "SECRET", "a=SECRET" }, { collector:last().headers["x-token"], web:last().headers.baggage })
    end)
  end

  it("link a batch's messages to their list, and leave a command that sends before it ends", function()
    local collector = outside.http()
    local source = [[
      return {
        name = "$APP",
        routes = { job = { exchange = "$APP" } },
        consumers = {
          work = { exchange = "$APP", bind = "job", batch = { size = 2, wait = "1m" }, handler = function() end },
        },
      }
    ]]
    local app = support.app(source, { OTEL_EXPORTER_OTLP_ENDPOINT = collector.url, OTEL_BSP_SCHEDULE_DELAY = "20" })
    local worker = app:start()
    app:ok("send", "job", { input = "{}\n{}\n", env = { OTEL_BSP_SCHEDULE_DELAY = "600000" } })
    support.eventually(function()
      assert.matches(collector.url .. "%s+3%s+0%s+0\n", app:ok("status").stdout)
    end)
    assert.matches("exports spans to " .. collector.url, app:run("doctor").stdout, 1, true)
    assert.equal(0, worker:stop())
    local links = {}
    for index, span in ipairs(decoded(collector)) do
      links[index] = span.kind .. " " .. #span.links
    end
    table.sort(links)
    assert.same({ "consumer 1", "consumer 1", "consumer 2", "producer 0", "producer 0" }, links)
  end)

  it("cost no message while the collector is silent, and are counted when they are dropped", function()
    local shop = Shop.new {
      env = {
        OTEL_EXPORTER_OTLP_ENDPOINT = outside.http().url .. "?fault=stall",
        MOONPOST_ADMIN = "127.0.0.1:0",
        OTEL_BSP_MAX_QUEUE_SIZE = "50",
        OTEL_EXPORTER_OTLP_TIMEOUT = "600000",
      },
    }
    local worker, ids, input = shop:start(), Shop.numbered(200)
    shop:ok("send", "job", "--id-field", "n", { input = input, env = { OTEL_SDK_DISABLED = "true" } })
    shop:expect("done", ids)
    support.eventually(function()
      local spans = shop:status().workers[1].spans
      assert.same({ 0, 100, 300 }, { spans.exported, spans.queued, spans.dropped })
    end)
    assert.matches("has dropped 300 spans", shop:run("doctor").stdout)
    worker:await "spans are dropped"
    local _, metrics = admin.http("GET", worker:await "the dashboard is at (http://[^/]+)/" .. "/metrics")
    assert.matches('spans_total{[^}]*outcome="dropped"} 300\n.*spans_queued{[^}]*} 100\n', metrics)
  end)
end)
