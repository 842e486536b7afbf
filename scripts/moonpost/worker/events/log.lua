-- Writes events to the log.

local Headers = require "moonpost.message.headers"
local duration = require "moonpost.duration"
local trace_context = require "moonpost.trace_context"

local LOSSES = {
  lost = "a retry never came back from the broker (was its queue purged, or has a policy dropped it?); send it again",
  replay = "a replay never came back from the broker, so its record has failed again",
  freed = "the attempts and steps of a message that never came back are forgotten",
}

---@param log moonpost.Log
---@return moonpost.Listeners
return function(log)
  ---@param level "debug"|"info"|"warn"|"error"
  ---@param message string
  ---@param delivery moonpost.Delivery
  ---@param fields? table
  local function write(level, message, delivery, fields)
    fields = fields or {}
    fields.id, fields.consumer = delivery.name or delivery.id, delivery.consumer
    fields.trace_id = trace_context.id((delivery.attempt or delivery).traceparent)
    log:write(level, message, fields)
  end

  ---@param level "warn"|"error"
  ---@param words string
  ---@return fun(delivery: moonpost.Delivery, failure: moonpost.AttemptFailure)
  local function on_failure(level, words)
    return function(delivery, failure)
      write(level, words .. failure.text, delivery, {
        attempt = (delivery.spent or 0) + 1,
        retry_in = failure.kind == "retry" and duration.format(failure.wait) or nil,
        stack = failure.trace[2] and table.concat(failure.trace, " < "),
      })
    end
  end

  ---@type moonpost.Listeners, table<string, true>
  local on, warned =
    {
      retried = on_failure("warn", "attempt failed: "),
      failed = on_failure("error", "failed for good: "),
      excused = on_failure("warn", "attempt not counted: "),
    }, {}

  function on.refused(envelope, refusal)
    if refusal.wait then
      local fields = { id = envelope.id, route = envelope.route, attempt = envelope.attempts }
      fields.retry_in, fields.trace_id = duration.format(refusal.wait), Headers.trace_id(envelope.properties)
      log:warn("the publish was refused: " .. refusal.reason, fields)
    end
  end

  function on.unwanted(envelope)
    log:warn(
      "a reply was dropped, since its caller's queue is gone",
      { id = envelope.id, queue = envelope.routing_key }
    )
  end

  function on.send_failed(notice)
    log:error(
      "the send failed for good: " .. notice.error,
      { id = notice.id, route = notice.route, stage = notice.stage, trace_id = Headers.trace_id(notice.properties) }
    )
  end

  function on.resent(check)
    log:info("resent", { id = check.id, route = check.route })
  end

  function on.not_resent(check, why)
    log:write(why.expected and "debug" or "warn", "not resent: " .. why.reason, { id = check.id, route = check.route })
  end

  function on.anonymous(delivery)
    if not warned[delivery.consumer] then
      warned[delivery.consumer] = true
      local message = "a message came without an id, so a duplicate of it would be handled again (have its sender set "
        .. "`message_id`, or give the consumer `id` or `require_id`); further ones are not logged"
      write("warn", message, delivery, { routing_key = delivery.routing_key })
    end
  end

  local prioritised = {}
  function on.prioritised(delivery)
    if not prioritised[delivery.consumer] then
      prioritised[delivery.consumer] = true
      local message = "a message has a `priority`, which RabbitMQ 3 ignores on this queue (use a new queue with "
        .. '`queue_type = "classic"` and the argument `x-max-priority`); further ones are not logged'
      write("warn", message, delivery)
    end
  end

  function on.key_held(delivery)
    write("warn", "its key waits until this failure is replayed or discarded", delivery, { key = delivery.key })
  end

  function on.crashed(delivery, reason)
    write("error", "failed for good: " .. reason, delivery)
  end

  function on.write_refused(delivery, reason)
    write("error", reason, delivery)
  end

  function on.diverted(delivery, reason)
    write("warn", "the retry waits in the outbox, since " .. reason, delivery)
  end

  function on.stored(notice, outcome)
    local fields = { id = notice.id, consumer = notice.consumer, route = notice.route }
    if outcome == "resent" or outcome == "replaced" then
      local kept = outcome == "replaced" and "; its new body is kept for that replay" or ""
      log:warn("an id that has failed was sent again, and waits for `moonpost failed replay`" .. kept, fields)
    else
      log:debug("failure notice: " .. outcome, fields)
    end
  end

  function on.lost(loss)
    local consumer = loss.owner:match "^[^@].*"
    log:write(loss.verdict == "freed" and "info" or "error", LOSSES[loss.verdict], {
      id = loss.id,
      consumer = consumer,
      last_error = loss.error,
    })
  end

  function on.hook_failed(record, failure)
    local fields = { id = record.id, consumer = record.consumer, retry_in = duration.format(failure.wait) }
    log:error(("%s failed: %s"):format(failure.hook, failure.reason), fields)
  end

  if log.verbose then
    function on.deferred(delivery, failure)
      write("debug", failure.text, delivery, { retry_in = duration.format(failure.wait) })
    end
    function on.done(deliveries)
      for _, delivery in ipairs(deliveries) do
        write("debug", "done", delivery, { attempt = (delivery.spent or 0) + 1 })
      end
    end
    function on.duplicate(delivery)
      write("debug", "dropped as a duplicate", delivery, { attempt = delivery.token and (delivery.spent or 0) + 1 })
    end
  end
  return on
end
