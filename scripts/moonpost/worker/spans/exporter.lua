-- Posts finished spans to the collector, a batch at a time. Nothing waits for it: what does not fit is dropped.

local Condition = require "moonpost.async.condition"
local Link = require "moonpost.clients.link"
local Queue = require "moonpost.async.queue"
local errors = require "moonpost.errors"
local http = require "moonpost.clients.http"
local request = require "moonpost.clients.http_request"
local text = require "moonpost.text"

local MAX_QUEUED_BYTES, MAX_BATCH_BYTES, MAX_REPLY = 16 << 20, 2 << 20, 4 << 20
local WARN_SECONDS = 60
local RETRYABLE = { [429] = true, [502] = true, [503] = true, [504] = true, unavailable = true, timeout = true }

---Names and values in turn. A value of false leaves its name out.
---@alias moonpost.SpanAttributes (string|integer|boolean)[]

---@class moonpost.SpanFormat
---@field content_type string
---@field shape fun(name: string, kind: integer, attributes: moonpost.SpanAttributes): string What many spans share.
---@field span moonpost.WriteSpan
---@field request fun(resource: moonpost.SpanAttributes, version: string, spans: string[]): string
---@field rejected fun(body: string): integer How many spans a reply of success says were not taken.

---@class moonpost.SpanReport
---@field warnings? string[] What is wrong with the variables.
---@field collector? string Its scheme, host and port. Absent if spans are off, as are the fields below.
---@field ratio? number
---@field exported? integer
---@field dropped? integer
---@field queued? integer
---@field dropping? boolean Some were dropped in the last minute or two.
---@field error? string Why the last export failed.

---@class moonpost.SpanExporter
---@field format moonpost.SpanFormat
---@field exported integer
---@field dropped integer
---@field queued integer With the batch that is on its way.
---@field private scope moonpost.Scope For the HTTP client. It is in no trace, so exports make no spans.
---@field private settings moonpost.SpanSettings
---@field private resource moonpost.SpanAttributes
---@field private version string
---@field private queue moonpost.Queue
---@field private bytes integer Of the queue.
---@field private link moonpost.Link
---@field private due moonpost.Condition
---@field private running boolean
---@field private stopping? boolean
---@field private warned_at number
local Exporter = {}
Exporter.__index = Exporter

---@param worker moonpost.Worker
---@param settings moonpost.SpanSettings
---@return moonpost.SpanExporter
function Exporter.new(worker, settings)
  local host, resource = worker.host, {}
  local version = host.system and host.system.version or "test"
  local all = {
    ["service.name"] = worker.app.name,
    ["service.instance.id"] = worker.id,
    ["host.name"] = host.hostname,
    ["process.pid"] = host.pid,
    ["telemetry.sdk.name"] = "moonpost",
    ["telemetry.sdk.language"] = "lua",
    ["telemetry.sdk.version"] = version,
  }
  for name, value in pairs(settings.resource) do
    all[text.utf8(name)] = value
  end
  for index, name in ipairs(text.keys(all)) do
    resource[2 * index - 1], resource[2 * index] = name, all[name]
  end
  return setmetatable({
    format = require("moonpost.worker.spans." .. settings.format),
    exported = 0,
    dropped = 0,
    queued = 0,
    scope = { worker = worker },
    settings = settings,
    resource = resource,
    version = version,
    queue = Queue.new(),
    bytes = 0,
    link = Link.new(worker.loop, worker.log, "collector"),
    due = Condition.new(),
    running = false,
    warned_at = -math.huge,
  }, Exporter)
end

---@private
---@param count integer
---@param reason string
function Exporter:drop(count, reason)
  local worker = self.scope.worker
  self.dropped = self.dropped + count
  if worker.loop.now() >= self.warned_at + WARN_SECONDS then
    self.warned_at = worker.loop.now()
    worker.log:warn(("spans are dropped, since %s; this is logged once a minute"):format(reason), {
      dropped = self.dropped,
    })
  end
end

---One try.
---@private
---@param body string
---@return moonpost.HttpResponse?
---@return moonpost.Error?
function Exporter:post(body)
  local call = request.new(self.settings.http)
  call.body, call.limit = body, MAX_REPLY
  call.headers["content-type"] = { "Content-Type: " .. self.format.content_type }
  return http.call(self.scope, call)
end

---Tries for as long as the fault may pass, and our patience lasts.
---@private
---@param spans string[]
function Exporter:export(spans)
  local loop, link = self.scope.worker.loop, self.link
  local body, deadline = self.format.request(self.resource, self.version, spans), loop.now() + self.settings.patience
  for failures = 1, math.maxinteger do
    local last = self.stopping
    local response, err = self:post(body)
    if response then
      local rejected = math.max(0, math.min(#spans, self.format.rejected(response.body)))
      link:recover()
      self.exported = self.exported + #spans - rejected
      return rejected > 0 and self:drop(rejected, "the collector has rejected them")
    end
    ---@cast err moonpost.Error
    link:fail(errors.new("unavailable", "spans cannot be exported: " .. err.message))
    if last or not RETRYABLE[err.status or err.code] or loop.now() + (err.retry_after or 0) >= deadline then
      return self:drop(#spans, "an export has failed")
    end
    local retry_at = loop.now() + (err.retry_after or 0)
    if not self.stopping then
      link:back_off(failures, deadline)
    end
    while not self.stopping and loop.now() < retry_at do
      self.due:wait(retry_at - loop.now())
    end
  end
end

---@private
function Exporter:run()
  local queue, settings = self.queue, self.settings
  while queue.size > 0 do
    if queue.size < settings.batch and not self.stopping then
      self.due:wait(settings.delay)
    end
    local spans, bytes = {}, 0
    while queue.size > 0 and #spans < settings.batch and bytes < MAX_BATCH_BYTES do
      spans[#spans + 1] = queue:pop()
      bytes = bytes + #spans[#spans]
    end
    self.bytes = self.bytes - bytes
    self:export(spans)
    self.queued = self.queued - #spans
  end
  self.running = false
end

---Does not wait.
---@param span moonpost.Span
---@param ended number Unix seconds.
function Exporter:add(span, ended)
  local queue, began = self.queue, span.began
  if queue.size >= self.settings.queue or self.bytes >= MAX_QUEUED_BYTES then
    return self:drop(1, "the collector is too slow or away")
  end
  ended = ended > began and ended or began -- The clock may have been set back.
  local encoded =
    self.format.span(span.context, span.parent, span.shape, span.attributes, began, ended, span.error, span.links)
  queue:push(encoded)
  self.queued, self.bytes = self.queued + 1, self.bytes + #encoded
  if not self.running then
    self.scope.worker.loop:spawn(self.run, self)
    self.running = true
  elseif queue.size == self.settings.batch then
    self.due:notify()
  end
end

---From now on, spans go at once, and each batch has one more try.
function Exporter:flush()
  self.stopping = true
  self.due:notify()
  self.link:hurry()
end

---@param report moonpost.SpanReport
function Exporter:add_to(report)
  local trouble = self.link.trouble
  report.collector, report.ratio, report.error =
    self.settings.origin, self.settings.ratio, trouble and text.utf8(trouble.message)
  report.exported, report.dropped, report.queued = self.exported, self.dropped, self.queued
  report.dropping = self.scope.worker.loop.now() < self.warned_at + 2 * WARN_SECONDS or nil
end

return Exporter
