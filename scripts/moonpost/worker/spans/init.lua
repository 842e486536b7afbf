-- OpenTelemetry spans, if the standard variables ask for them. Otherwise nothing of this is loaded but the settings.
--
--   settings.lua      reads the variables
--   tracer.lua        samples, and starts spans; worker/events/spans.lua does so for attempts and steps
--   conventions.lua   says what a span shows
--   exporter.lua      queues and posts them, as protobuf.lua or json.lua writes them

local read_settings = require "moonpost.worker.spans.settings"

---@class moonpost.Spans
---@field tracer moonpost.Tracer|false
---@field private exporter? moonpost.SpanExporter
---@field private warnings string[]
local Spans = {}
Spans.__index = Spans

---@param worker moonpost.Worker
---@return moonpost.Spans
function Spans.open(worker)
  local settings = read_settings(function(name)
    return worker:variable(name)
  end)
  local self = setmetatable({ tracer = false, warnings = settings.warnings }, Spans)
  for _, warning in ipairs(settings.warnings) do
    worker.log:warn(warning)
  end
  if settings.http then
    self.exporter = require("moonpost.worker.spans.exporter").new(worker, settings)
    self.tracer = require("moonpost.worker.spans.tracer").new(worker, settings, self.exporter)
    local listeners = require "moonpost.worker.events.spans"(self.tracer, function()
      return next(worker.app.tables) ~= nil
    end)
    worker.events:subscribe("spans", listeners)
  end
  return self
end

---For a worker that stops: sends what has gathered. Does not wait.
---@return boolean flushed Whether nothing is left.
function Spans:flushed()
  if self.exporter then
    self.exporter:flush()
  end
  return not self.exporter or self.exporter.queued == 0
end

---@return moonpost.SpanReport? report Nil if there is nothing to tell.
function Spans:report()
  local report = { warnings = self.warnings[1] and self.warnings }
  if self.exporter then
    self.exporter:add_to(report)
  end
  return next(report) and report
end

return Spans
