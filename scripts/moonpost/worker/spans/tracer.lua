-- Decides which traces are sampled, and makes their spans. One that is not sampled only has its context passed on.

local conventions = require "moonpost.worker.spans.conventions"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local task = require "moonpost.async.task"
local trace_context = require "moonpost.trace_context"

local byte, sub, hex, traceparents = string.byte, string.sub, native.hex, native.traceparents
local SIZE, NOWHERE = trace_context.SIZE, trace_context.NOWHERE
local STOCK, MAX_SHAPES = 256, 1000

---By the byte that ends a traceparent: whether its flag says "sampled"; and the digit with that flag turned over.
---@type table<integer, boolean>, table<integer, string>
local SAMPLED, TURNED = {}, {}
for flags = 0, 15 do
  local digit = byte(("%x"):format(flags))
  SAMPLED[digit], TURNED[digit] = flags & 1 == 1, ("%x"):format(flags ~ 1)
end

---@class moonpost.Span
---@field tracer moonpost.Tracer
---@field context moonpost.TraceContext Its own, which its children get.
---@field parent? moonpost.TraceContext
---@field shape string Its name, its kind and the attributes that it shares with others, encoded.
---@field attributes moonpost.SpanAttributes
---@field began number Unix seconds.
---@field links? moonpost.TraceContext[]
---@field error? string Its status. It is never an error's text, which may quote a body or a value.
---@field finished? boolean
---@field scope? moonpost.Scope That of an outside call.
local Span = {}
Span.__index = Span

---@param name string
---@param value string|integer|boolean|nil
function Span:set(name, value)
  local attributes = self.attributes
  local count = #attributes
  attributes[count + 1], attributes[count + 2] = name, value or false
end

---@param error_type? string If it has failed.
---@param place? string The file and line at which it did.
---@param ended? number Now by default.
function Span:finish(error_type, place, ended)
  if not self.finished then
    self.finished = true
    if error_type then
      self:set("error.type", error_type)
      self.error = place and error_type .. " at " .. place or error_type
    end
    self.tracer.exporter:add(self, ended or self.tracer.time())
  end
end

---Ends the span of an outside call.
---@param err? moonpost.Error
function Span:answered(err)
  self:set("db.response.status_code", err and (err.errno and tostring(err.errno) or err.sqlstate))
  self:finish(err and tostring(err.status or err.sqlstate or err.code))
end

---The call has raised, or its handler was stopped.
---@param err any
function Span:__close(err)
  local cause = self.scope and self.scope.stopped or err
  self:finish(errors.is(cause) and cause.code or "_OTHER")
end

---@class moonpost.Tracer
---@field exporter moonpost.SpanExporter
---@field time fun(): number
---@field follows_parent boolean
---@field private worker moonpost.Worker
---@field private random fun(count: integer): string
---@field private threshold integer A trace is sampled if the last seven bytes of its id reach this.
---@field private salt string
---@field private stock string[] Contexts for new traces. Making many at once keeps a send cheap.
---@field private chosen table<integer, true> Those of them that are sampled.
---@field private left integer
---@field private shapes table<string, string>
---@field private shape_count integer
local Tracer = {}
Tracer.__index = Tracer

---@param worker moonpost.Worker
---@param settings moonpost.SpanSettings
---@param exporter moonpost.SpanExporter
---@return moonpost.Tracer
function Tracer.new(worker, settings, exporter)
  return setmetatable({
    worker = worker,
    exporter = exporter,
    time = worker.host.time,
    random = worker.host.random,
    follows_parent = settings.follows_parent == true,
    threshold = (1 << 56) - math.floor(settings.ratio * 2 ^ 56),
    salt = native.digest(worker.app.name):sub(1, 2),
    stock = {},
    chosen = {},
    left = 0,
    shapes = {},
    shape_count = 0,
  }, Tracer)
end

---Sets the flag of a context as our sampler decides.
---@private
---@param context moonpost.TraceContext
---@return moonpost.TraceContext
---@return boolean sampled
function Tracer:decide(context)
  local flags = byte(context, SIZE)
  if self.follows_parent then
    return context, SAMPLED[flags]
  end
  local sampled = tonumber(sub(context, 22, 35), 16) >= self.threshold
  return sampled == SAMPLED[flags] and context or sub(context, 1, SIZE - 1) .. TURNED[flags] .. sub(context, SIZE + 1),
    sampled
end

---@param context moonpost.TraceContext
---@return moonpost.TraceContext context Of a new span in the same trace.
function Tracer:child(context)
  return sub(context, 1, 36) .. hex(self.random(8)) .. sub(context, 53)
end

---Where the work that a context leads to stands.
---@param context? moonpost.TraceContext
---@param digest? string The identity of a message. If it brings no trace, all its attempts find the same one by this.
---@return moonpost.TraceContext context The new span's; or, if the work is not sampled, what it passes on.
---@return boolean? sampled
---@return moonpost.TraceContext? parent
function Tracer:enter(context, digest)
  if context then
    if #context > SIZE and sub(context, 1, SIZE) == NOWHERE then
      local fresh, sampled = self:enter(nil, digest)
      return fresh .. sub(context, SIZE + 1), sampled
    end
    local decided, sampled = self:decide(context)
    return sampled and self:child(decided) or decided, sampled, context
  elseif digest then
    local made, chosen = traceparents(self.salt .. digest, self.threshold)
    return chosen[1] and self:child(made[1]) or made[1], chosen[1]
  end
  local left = self.left
  if left == 0 then
    left, self.stock, self.chosen = STOCK, traceparents(self.random(16 * STOCK), self.threshold)
  end
  self.left = left - 1
  return self.stock[left], self.chosen[left]
end

---@return moonpost.TraceContext context Of a new trace that is sampled whatever the sampler would say.
function Tracer:force()
  return traceparents(self.random(16), 0)[1]
end

---@param key string Names all that `describe` is given.
---@param describe fun(...: any): string, integer, moonpost.SpanAttributes
---@param ... any
---@return string shape
function Tracer:shape(key, describe, ...)
  local shape = self.shapes[key]
  if not shape then
    if self.shape_count >= MAX_SHAPES then
      self.shapes, self.shape_count = {}, 0
    end
    shape = self.exporter.format.shape(describe(...))
    self.shapes[key], self.shape_count = shape, self.shape_count + 1
  end
  return shape
end

---@param context moonpost.TraceContext
---@param parent? moonpost.TraceContext
---@param shape string
---@param attributes moonpost.SpanAttributes
---@return moonpost.Span
function Tracer:start(context, parent, shape, attributes)
  local span = { tracer = self, context = context, parent = parent, shape = shape, attributes = attributes }
  span.began = self.time()
  return setmetatable(span, Span)
end

---Starts the span of a send that is sampled. It ends when the send is accepted.
---@param envelope moonpost.Envelope
---@param context moonpost.TraceContext
---@param parent? moonpost.TraceContext
function Tracer:sending(envelope, context, parent)
  local current = task.current()
  local release = (current and current.scope or self.worker).generation.release
  local key = "send " .. release .. envelope.route .. "\0" .. envelope.exchange .. "\0" .. envelope.routing_key
  local shape = self:shape(key, conventions.send, envelope, release)
  envelope.span = self:start(context, parent, shape, { "messaging.message.id", envelope.id })
end

---See `effect.span`.
---@param scope moonpost.Scope
---@param kind "http"|"sql"|"mail"|"redis"
---@param ... any What that function of conventions.lua takes.
---@return moonpost.Span?
function Tracer:call(scope, kind, ...)
  local parent = scope.traceparent
  if not (parent and SAMPLED[byte(parent, SIZE)]) then
    return nil
  end
  local span = self:start(self:child(parent), parent, self.exporter.format.shape(conventions[kind](...)), {})
  span.scope = scope
  return span
end

return Tracer
