-- `moonpost.send`, `moonpost.cancel` and `moonpost.transaction`.

local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local outage = require "moonpost.app.outage"
local outgoing = require "moonpost.message.outgoing"
local running = require "moonpost.api.running"
local schema = require "moonpost.app.schema"
local text = require "moonpost.text"

---@class moonpost.SendOptions
---@field id? string|integer Sends with the same route and id are handled once. A new UUID by default.
---@field headers? table<string, any>
---@field properties? moonpost.Properties `content_type`, `content_encoding`, `correlation_id`, `reply_to`, `priority`, `timestamp`, `type` and `app_id`.
---@field key? string|integer Sends with one key enter a queue in the order in which they were accepted.
---@field debounce? { key?: string|integer, wait: moonpost.Duration, max?: moonpost.Duration } Replaces that key's send that still waits.
---@field delay? moonpost.Duration
---@field at? number Unix seconds.
---@field wait? "confirm" Also wait until the broker has the message.

local sending = {}

---@param scope moonpost.Scope
---@return moonpost.AppSpec app A handler keeps to the routes of its own generation.
local function app_of(scope)
  return scope.attempt and scope.generation.app or scope.worker.app
end

---@param scope moonpost.Scope
---@param result any
---@param err moonpost.Error?
local function check(scope, result, err)
  if not result then
    scope.uncertain = scope.uncertain or (err and err.uncertain)
    error(err, 0)
  end
end

---Sends a message, and returns once it can no longer be lost.
---@param route string
---@param data any A string goes as it is, and anything else as JSON.
---@param options? moonpost.SendOptions
---@return string id
function sending.send(route, data, options)
  local scope, worker = running "moonpost.send"
  local envelope = outgoing.envelope(worker, app_of(scope), route, data, options, scope.traceparent)
  local confirm = options and options.wait == "confirm"
  local direct = envelope.check and not (envelope.delay or envelope.due_at or envelope.intent)
  local _ <close> = scope.attempt and not direct and outage.watch(scope, worker.ledger.redis.link)
  local _ <close> = scope.attempt and (direct or confirm) and outage.watch(scope, worker.publisher.link)
  check(scope, worker.producer:send(envelope, confirm))
  return envelope.id
end

---Withdraws the delayed sends of this route and id that are not yet on their way.
---@param route string
---@param id string|integer
---@return boolean cancelled False if there was none.
function sending.cancel(route, id)
  local scope, worker = running "moonpost.cancel"
  local app = app_of(scope)
  local _ <close> = outage.watch(scope, worker.ledger.redis.link)
  local count, err =
    worker.producer.outbox:cancel(outgoing.route(app, route).name, outgoing.id(app, id), worker:deadline())
  check(scope, count, err)
  return count > 0
end

---Ties a message to a commit elsewhere. A check is confirmed first, so whenever this process dies, the route's
---`resend` hook is later asked whether the commit happened.
---@param route string One with `delivery = "check"` and a `resend` hook.
---@param id string|integer
---@param fn fun(id: string): any, any Commits, and returns the message's data; or `moonpost.ROLLED_BACK`.
---@param options? { headers?: table<string, any> }
---@return string? id Nil if `fn` rolled back.
function sending.transaction(route, id, fn, options)
  local scope, worker = running "moonpost.transaction"
  local app = app_of(scope)
  local spec = outgoing.route(app, route)
  if not spec.resend then
    errors.raise(
      "invalid",
      'moonpost.transaction needs route %s to have `delivery = "check"` and a `resend` hook',
      text.quote(route)
    )
  end
  schema.callable(fn, "moonpost.transaction: the third argument")
  options = schema.record { headers = { schema.of_type "table" } }(options or {}, "moonpost.transaction: options")
  options.id = outgoing.id(app, id)
  local hollow = outgoing.envelope(worker, app, route, "", options, scope.traceparent, true)
  hollow.hollow = true

  local started = worker.loop.now()
  do
    local _ <close> = outage.watch(scope, worker.publisher.link)
    errors.check(worker.checks:schedule(hollow, 1, worker:deadline()))
  end
  local data, err = fn(hollow.id)
  if rawequal(data, outgoing.ROLLED_BACK) then
    return nil
  elseif not data then
    error(err or errors.new("invalid", "moonpost.transaction: the function returned no data"), 0)
  end

  -- The commit has happened. From here on nothing may look like its failure, and the check covers what goes wrong.
  local fields, late = { id = hollow.id, route = route }, worker.loop.now() - started > spec.check_after[1]
  local built, message = pcall(outgoing.envelope, worker, app, route, data, options, scope.traceparent)
  local sent, reason = nil, message --[[@as any]]
  if late then
    -- The hook may have answered ROLLED_BACK for the last time, so the message gets checks of its own.
    worker.log:warn(
      ("the transaction outlasted its first check of %s"):format(duration.format(spec.check_after[1])),
      fields
    )
    local envelope = built and message or hollow
    if not worker.checks:send(envelope) then
      worker.producer:park(envelope)
    end
    sent = built
  elseif built then
    sent, reason = worker.publisher:send(message, math.min(worker:deadline(), worker.loop.now() + 5))
  end
  if sent then
    worker.events:emit("accepted", { message })
  else
    worker.events:emit("not_accepted", { built and message or nil }, reason)
    worker.log:warn("committed, and left to its check: " .. faults.describe(reason), fields)
  end
  return hollow.id
end

return sending
