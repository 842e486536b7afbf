-- Adds events to the timelines of messages whose route or consumer has `trace = true`.

local Headers = require "moonpost.message.headers"
local trace_context = require "moonpost.trace_context"

---@param specs table<string, { trace: boolean }>
---@return boolean
local function any_traced(specs)
  for _, spec in pairs(specs) do
    if spec.trace then
      return true
    end
  end
  return false
end

---@param timeline moonpost.Timeline
---@param app moonpost.AppSpec
---@param worker_id string
---@return moonpost.Listeners
return function(timeline, app, worker_id)
  ---@type table<string, function>
  local on = {}
  if not (any_traced(app.routes) or any_traced(app.consumers)) then
    return on
  end

  ---@param subject { id: string?, name: string?, route: string?, consumer: string?, [string]: any }
  ---@param event string
  ---@param detail? string
  local function add(subject, event, detail)
    local consumer, id = subject.consumer, subject.name or subject.id
    local spec = consumer and app.consumers[consumer] or not consumer and app.routes[subject.route]
    if spec and spec.trace and id then
      local route = not consumer and subject.route or nil
      local entry = { event = event, consumer = consumer, route = route, detail = detail, worker = worker_id }
      entry.trace_id = event == "accepted" and Headers.trace_id(subject.properties)
        or consumer and trace_context.id((subject.attempt or subject).traceparent)
        or nil
      timeline:add(id, entry)
    end
  end

  for event, shown in pairs { accepted = "accepted", confirmed = "confirmed", done = "done" } do
    on[event] = function(subjects)
      for _, subject in ipairs(subjects) do
        local ending = subject.attempt and subject.attempt.ending
        add(subject, ending and ending.kind or shown, ending and ending.reason)
      end
    end
  end
  for _, event in ipairs { "retried", "failed", "excused", "deferred" } do
    on[event] = function(delivery, failure)
      add(delivery, event, failure.text)
    end
  end
  for _, event in ipairs { "verified", "unanswered" } do
    on[event] = function(check)
      add(check, event, "check " .. check.number)
    end
  end
  function on.receipts(receipts, consumer)
    for _, receipt in ipairs(receipts) do
      add({ route = receipt.route, id = receipt.id }, "receipt", consumer)
    end
  end
  function on.refused(envelope, refusal)
    if refusal.wait then
      add(envelope, "refused", refusal.reason)
    end
  end
  function on.send_failed(notice)
    add(notice, "failed", notice.error)
  end
  function on.resent(check)
    add(check, "resent")
  end
  function on.not_resent(check, why)
    add(check, "not resent", why.reason)
  end
  function on.started(delivery, attempt)
    local generation = delivery.attempt.generation
    add(delivery, "started", "attempt " .. attempt .. (generation.on_trial and ", canary " .. generation.release or ""))
  end
  function on.step(delivery, name)
    add(delivery, "step", name)
  end
  function on.parked(delivery)
    add(delivery, "parked", delivery.key and "key " .. delivery.key)
  end
  function on.kept(delivery)
    add(delivery, "kept", delivery.key and "key " .. delivery.key)
  end
  function on.waiting(delivery, wait)
    add(delivery, "waiting", wait.name)
  end
  function on.duplicate(delivery)
    add(delivery, "duplicate")
  end
  return on
end
