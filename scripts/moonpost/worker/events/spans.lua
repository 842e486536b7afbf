-- Turns events into the spans of sends, attempts and steps.
--
-- An attempt's span lasts until the ledger has its outcome, so it covers the commit. While it or one of its steps runs,
-- the scope has that span's context, which sends and outside calls take as their parent.

local Headers = require "moonpost.message.headers"
local Workflow = require "moonpost.message.workflow"
local conventions = require "moonpost.worker.spans.conventions"
local errors = require "moonpost.errors"
local guard = require "moonpost.app.guard"
local trace_context = require "moonpost.trace_context"

local MAX_LINKS = 128

---@class moonpost.Delivery
---@field span? moonpost.AttemptSpan That of its attempt, while that is open.

---@class moonpost.Attempt
---@field span? moonpost.Span In the scope of a batch handler's list.

---@class moonpost.AttemptSpan: moonpost.Span
---@field steps? moonpost.StepSpan[]
---@field list? moonpost.Span

---@class moonpost.StepSpan: moonpost.Span
---@field name string
---@field outer? moonpost.TraceContext What its scope had before.
---@field ended? number When its function did.

---Takes a step's context out of its scope.
---@param step moonpost.StepSpan
local function leave(step)
  if step.scope and step.scope.traceparent == step.context then
    step.scope.traceparent = step.outer
  end
end

---@param delivery moonpost.Delivery
---@param name string
---@return moonpost.StepSpan?
local function open_step(delivery, name)
  for _, step in ipairs(delivery.span and delivery.span.steps or {}) do
    if step.name == name and not step.finished then
      return step
    end
  end
end

---@param delivery moonpost.Delivery
---@param outcome string
---@param failure? moonpost.AttemptFailure
local function finish(delivery, outcome, failure)
  local span = delivery.span
  if not span then
    return
  end
  local code = failure and errors.is(failure.value) and rawget(failure.value, "code")
  local error_type = failure and (type(code) == "string" and code or "_OTHER")
  delivery.span = nil
  for index = 1, span.steps and #span.steps or 0 do
    span.steps[index]:finish(error_type or "_OTHER", nil, span.steps[index].ended)
  end
  span:set("moonpost.outcome", outcome)
  span:finish(error_type, failure and failure.trace[1])
  if span.list then
    span.list:finish()
  end
end

---A handler's calls for a whole list belong to none of its messages. They get a trace of their own, linked both ways.
---@param tracer moonpost.Tracer
---@param span moonpost.AttemptSpan
---@param scope moonpost.Attempt
local function join_list(tracer, span, scope)
  local list = scope.span
  if not list then
    local shape = tracer.exporter.format.shape(conventions.process(scope.consumer.spec, "", scope.generation.release))
    list = tracer:start(tracer:force(), nil, shape, { "messaging.batch.message_count", #scope.list })
    scope.span, scope.traceparent, list.links = list, list.context, {}
  end
  list.links[#list.links + 1] = #list.links < MAX_LINKS and span.context or nil
  span.list, span.links = list, { list.context }
end

---The event that has woken a workflow is in its own sender's trace.
---@param wait? moonpost.JournalEntry
---@return moonpost.TraceContext[]? links
local function waking(wait)
  local event = wait and Workflow.event(wait)
  local context = event and Headers.context(event.properties)
  return trace_context.id(context) and { context }
end

---@param tracer moonpost.Tracer
---@param has_tables fun(): boolean Whether the app reads message tables.
---@return moonpost.Listeners
return function(tracer, has_tables)
  ---@type table<string, function>
  local on, follows_parent = {}, tracer.follows_parent

  ---@param envelopes moonpost.Envelope[]
  local function sent(envelopes)
    for index = 1, #envelopes do
      local span = envelopes[index].span
      if span then
        span:finish()
      end
    end
  end
  on.accepted = sent

  -- A row of a message table was accepted by its database, so its span lasts until the confirm.
  function on.confirmed(envelopes)
    if has_tables() then
      sent(envelopes)
    end
  end

  function on.not_accepted(envelopes, err)
    for _, envelope in ipairs(envelopes) do
      if envelope.span then
        envelope.span:finish(err.code)
      end
    end
  end

  function on.refused(envelope)
    on.not_accepted({ envelope }, { code = "refused" })
  end

  function on.started(delivery, number)
    if delivery.unsampled and follows_parent then
      return
    end
    -- Its list was split, or its lease had passed to another worker.
    finish(delivery, "repeated")
    local attempt = delivery.attempt
    local context, sampled, parent = tracer:enter(delivery.traceparent, delivery.digest)
    attempt.traceparent = context
    if not sampled then
      return
    end
    local spec, routing_key, release = attempt.consumer.spec, delivery.routing_key, attempt.generation.release
    local key = "process " .. release .. spec.name .. "\0" .. spec.queue .. "\0" .. routing_key
    -- stylua: ignore
    local span = tracer:start(context, parent, tracer:shape(key, conventions.process, spec, routing_key, release), {
      "messaging.message.id", delivery.name or delivery.id,
      "messaging.rabbitmq.message.delivery_tag", not (delivery.taken or delivery.resumed) and delivery.tag,
      "moonpost.attempt", number,
    }) --[[@as moonpost.AttemptSpan]]
    delivery.span = span
    if delivery.round then
      span:set("moonpost.round", delivery.round)
    end
    if attempt.batch then
      join_list(tracer, span, attempt.batch)
    elseif attempt.history then
      span.links = waking(attempt.history.wait)
    end
  end

  function on.step(delivery, name)
    local span = delivery.span
    if not span then
      return
    end
    local earlier, scope = open_step(delivery, name), guard.scope()
    if earlier then
      leave(earlier) -- A transaction runs again after a deadlock.
      earlier:finish("_OTHER", nil, earlier.ended)
    end
    local parent = not span.list and scope.traceparent or span.context
    local step = tracer:start(tracer:child(parent), parent, tracer:shape("step " .. name, conventions.step, name), {})
    ---@cast step moonpost.StepSpan
    span.steps = span.steps or {}
    span.steps[#span.steps + 1], step.name = step, name
    -- One transaction can be a step of every message in a list, and its statements then stay with the list.
    if not (span.list and scope.staging) then
      step.scope, step.outer, scope.traceparent = scope, scope.traceparent, step.context
    end
  end

  function on.step_ended(delivery, name)
    local step = delivery.span and open_step(delivery, name)
    if step then
      step.ended = tracer.time()
      leave(step)
    end
  end

  function on.step_recorded(delivery, name)
    local step = delivery.span and open_step(delivery, name)
    if step then
      step:finish()
    end
  end

  function on.done(deliveries)
    for index = 1, #deliveries do
      if deliveries[index].span then
        local ending = deliveries[index].attempt.ending
        finish(deliveries[index], ending and ending.kind or "done")
      end
    end
  end

  function on.waiting(delivery, wait)
    if delivery.span then
      delivery.span:set("moonpost.wait", wait.name)
      finish(delivery, "waiting")
    end
  end

  for event, is_error in pairs {
    retried = true,
    failed = true,
    excused = true,
    deferred = false,
    duplicate = false,
  } do
    on[event] = function(delivery, failure)
      finish(delivery, event, is_error and failure or nil)
    end
  end
  return on
end
