-- The collector behind `t:spans()`. Workers export to it as they would to a real one, and it reads their JSON.

local URL = "http://collector.moonpost.test/v1/traces"
local KINDS = { "internal", "server", "client", "producer", "consumer" }

---@class moonpost.testing.Span
---@field name string
---@field kind "producer"|"consumer"|"client"|"internal"
---@field trace_id string
---@field span_id string
---@field parent_id? string
---@field trace_state? string
---@field links { trace_id: string, span_id: string }[]
---@field attributes table<string, string|integer|boolean>
---@field resource table<string, string|integer|boolean>
---@field began number Virtual Unix seconds.
---@field seconds number
---@field error? string If it failed.

---@class moonpost.testing.Collector
---@field spans moonpost.testing.Span[]
local Collector = {}

---@param list table[]
---@return table<string, string|integer|boolean>
local function attributes_of(list)
  local attributes = {}
  for _, item in ipairs(list) do
    local value = item.value
    attributes[item.key] = value.stringValue or value.boolValue or tonumber(value.intValue)
  end
  return attributes
end

---@param data table An export's JSON.
---@param spans moonpost.testing.Span[] They are added to this.
function Collector.read(data, spans)
  local group = data.resourceSpans[1]
  local resource = attributes_of(group.resource.attributes)
  for _, span in ipairs(group.scopeSpans[1].spans) do
    local began, links = tonumber(span.startTimeUnixNano), {}
    for index, link in ipairs(span.links or {}) do
      links[index] = { trace_id = link.traceId, span_id = link.spanId }
    end
    spans[#spans + 1] = {
      name = span.name,
      kind = KINDS[span.kind],
      trace_id = span.traceId,
      span_id = span.spanId,
      parent_id = span.parentSpanId,
      trace_state = span.traceState,
      links = links,
      attributes = attributes_of(span.attributes),
      resource = resource,
      began = began // 1000 / 1e6,
      seconds = (tonumber(span.endTimeUnixNano) - began) / 1e9,
      error = span.status and span.status.message,
    }
  end
end

---Apps that run beside each other share one.
---@param stubs moonpost.testing.Stubs
---@param env table<string, string> The workers' variables, which are made to lead here.
---@return moonpost.testing.Collector
function Collector.open(stubs, env)
  local self = stubs.collector or { spans = {} }
  stubs.collector = self
  stubs.bindings.http.services[URL] = function(request)
    Collector.read(request.data, self.spans)
  end
  env.OTEL_EXPORTER_OTLP_TRACES_ENDPOINT, env.OTEL_EXPORTER_OTLP_TRACES_PROTOCOL = URL, "http/json"
  env.OTEL_BSP_SCHEDULE_DELAY = "0"
  return self
end

return Collector
