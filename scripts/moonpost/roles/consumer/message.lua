-- The `msg` that a handler gets.

local Headers = require "moonpost.message.headers"
local Item = require "moonpost.message.item"
local StagedIds = require "moonpost.roles.consumer.staged_ids"
local commands = require "moonpost.clients.redis.commands"
local content = require "moonpost.message.body"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local gather = require "moonpost.roles.consumer.gather"
local guard = require "moonpost.app.guard"
local native = require "moonpost.native"
local outage = require "moonpost.app.outage"
local outgoing = require "moonpost.message.outgoing"
local reading = require "moonpost.roles.consumer.reading"
local reply = require "moonpost.message.reply"
local schema = require "moonpost.app.schema"
local steps = require "moonpost.roles.consumer.steps"
local transaction = require "moonpost.roles.consumer.transaction"
local undo = require "moonpost.roles.consumer.undo"
local waits = require "moonpost.roles.consumer.waits"

-- These bound the work of the commit's script.
local MAX_STAGED, MAX_WORDS, MAX_STAGED_BYTES = 1000, 4000, 64 * 1024 * 1024

-- Without it, a handler that always defers would keep its worker busy for ever.
local SHORTEST_DEFERRAL = 0.01

local ATTEMPT = {}

---@class moonpost.Staged
---@field sends moonpost.Envelope[]
---@field writes string[][]
---@field bytes integer
---@field replied? boolean
---@field after? string For a workflow: the token of its last wait, or "" before the first.
---@field wait? moonpost.StagedWait It is not done, but waits.

---@class moonpost.Message
---@field id string The same on every attempt.
---@field routing_key string The original one, on retries too.
---@field key? string What the consumer's `key` function gives, or else the key that it was sent with.
---@field attempt integer Starts at 1, and again after a replay.
---@field body string The exact bytes.
---@field content string The body, inflated and in UTF-8 where its labels name a compression or a charset.
---@field data any The JSON in the body, decoded on first use. A body that won't decode rejects the message.
---@field envelope? table<string, any> What the framework of the consumer's `envelope` says about the data.
---@field headers table<string, any>
---@field properties moonpost.Properties
local Message = {}

---@param self any
---@param method string
---@return moonpost.Attempt
local function attempt_of(self, method)
  local attempt = type(self) == "table" and rawget(self, ATTEMPT)
  if not attempt then
    errors.raise("invalid", "write msg:%s(...), with a colon", method)
  elseif attempt.ended then
    errors.raise("invalid", "msg:%s works only while the message's handler runs", method)
  end
  return attempt
end

---Ends the attempt, from its handler or from a task that the handler started.
---@param attempt moonpost.Attempt
---@param reason moonpost.Error
local function stop(attempt, reason)
  attempt.verdict = attempt.verdict or attempt.batch and faults.at(coroutine.running(), reason)
  guard.stop(attempt.batch or attempt, reason)
  guard.stop(guard.scope(), reason)
end

---Ends the attempt as the handler has decided. In a batch the handler goes on with the other messages.
---@param attempt moonpost.Attempt
---@param reason moonpost.Error
local function decide(attempt, reason)
  if not attempt.batch then
    stop(attempt, reason)
  end
  attempt.verdict = attempt.verdict or faults.at(coroutine.running(), reason)
end

---@param attempt moonpost.Attempt
---@param method string
---@param bytes integer
---@return moonpost.Staged
local function stage(attempt, method, bytes)
  local scope = guard.scope()
  local holder = scope.staging and not scope.staging.ended and scope.staging[attempt] or attempt
  local staged = holder.staged or { sends = {}, writes = {}, bytes = 0 }
  local outer = holder ~= attempt and attempt.staged
  local count = #staged.sends + #staged.writes + (outer and #outer.sends + #outer.writes or 0)
  if scope.step_key then
    errors.raise(
      "invalid",
      "msg:%s cannot be called inside a step, which a retry would skip: call it after the step",
      method
    )
  elseif count >= MAX_STAGED or staged.bytes + (outer and outer.bytes or 0) + bytes > MAX_STAGED_BYTES then
    errors.raise("limit", "one attempt can stage at most %d writes and sends, of 64 MiB in all", MAX_STAGED)
  end
  holder.staged, staged.bytes = staged, staged.bytes + bytes
  return staged
end

---@param attempt moonpost.Attempt
---@param method string
---@param envelope moonpost.Envelope
---@return moonpost.Staged
local function stage_envelope(attempt, method, envelope)
  local needs = attempt.consumer.needs
  if envelope.intent then
    local _ <close> = outage.watch(attempt, needs.ledger.redis.link)
    errors.check(nil, needs.prepare_intent(envelope))
  end
  envelope.partition = needs.ledger:partition(attempt.delivery.digest)
  needs.outbox:address(envelope)
  local staged = stage(attempt, method, #envelope.body + #envelope.properties)
  table.insert(staged.sends, envelope)
  return staged
end

---Stages a Redis command, which runs with the commit and only then.
---@param ... string|number The command and its arguments. Keys are literal.
function Message:write(...)
  local attempt, words, bytes = attempt_of(self, "write"), commands.words(...), 0
  if attempt.consumer.needs.ledger.redis.nodes.cluster then
    errors.raise(
      "invalid",
      "msg:write cannot commit with the done mark on Redis Cluster: use moonpost.redis.call in a step"
    )
  elseif #words > MAX_WORDS then
    errors.raise("limit", "a staged write can have at most %d arguments", MAX_WORDS)
  end
  for _, word in ipairs(words) do
    bytes = bytes + #word + 16
  end
  table.insert(stage(attempt, "write", bytes).writes, words)
end

---Stages a message, which is sent with the commit and only then.
---@param route string
---@param data any
---@param options? moonpost.SendOptions
---@return string id
function Message:send(route, data, options)
  local attempt = attempt_of(self, "send")
  -- A transaction's row keeps the ids of its sends, and its function is not run again to count them.
  local origin = guard.scope().staging and attempt.consumer.needs.origin or StagedIds.origin_for(attempt, route)
  local envelope = outgoing.envelope(origin, attempt.generation.app, route, data, options, attempt.traceparent)
  if options and options.wait then
    errors.raise("invalid", "msg:send cannot wait, since nothing is sent before the commit")
  end
  stage_envelope(attempt, "send", envelope)
  return envelope.id
end

---Stages the answer to the gather that the message is an item of, or else to the caller that `reply_to` names.
---@param data any
---@return boolean asked False if nobody has asked for one, so that nothing is sent.
function Message:reply(data)
  local attempt = attempt_of(self, "reply")
  local needs, delivery = attempt.consumer.needs, attempt.delivery
  if Item.read_mark(delivery.item, attempt.generation.app.name) then
    gather.reply(attempt, data)
    return true
  end
  local envelope = reply.envelope(needs.origin, attempt.generation.app, delivery.properties, data, attempt.traceparent)
  if not envelope then
    return false
  elseif attempt.staged and attempt.staged.replied then
    errors.raise("invalid", "msg:reply was called twice, and a caller gets one answer")
  end
  stage_envelope(attempt, "reply", envelope).replied = true
  return true
end

---Stages `moonpost.cancel`. It withdraws the delayed sends of this route and id that were made before this call.
---@param route string
---@param id string|integer
function Message:cancel(route, id)
  local attempt = attempt_of(self, "cancel")
  stage_envelope(attempt, "cancel", outgoing.cancel(attempt.consumer.needs.origin, attempt.generation.app, route, id))
end

---Ends the attempt, even under `pcall`, and sends the message to the failed store.
---@param reason? any
function Message:reject(reason)
  local words = reason == nil and "rejected" or "rejected: " .. faults.describe(reason)
  decide(attempt_of(self, "reject"), errors.new("rejected", words, { permanent = true, reason = reason }))
end

---Ends the attempt, even under `pcall`. It counts as a failed one, and the next comes after this wait.
---@param after moonpost.Duration
---@param reason? any
function Message:retry(after, reason)
  local attempt, seconds, defect = attempt_of(self, "retry"), duration.parse(after)
  if not seconds then
    errors.raise("invalid", "msg:retry: %s", defect)
  end
  local words = reason == nil and "the handler asked for a retry" or faults.describe(reason)
  decide(attempt, errors.new("retry", words, { retry_after = seconds, reason = reason }))
end

---Ends the attempt, even under `pcall`, at no cost in attempts. The message comes back after this wait, with its steps.
---@param after moonpost.Duration
---@param reason? any
function Message:defer(after, reason)
  local attempt, seconds, defect = attempt_of(self, "defer"), duration.parse(after)
  if not seconds then
    errors.raise("invalid", "msg:defer: %s", defect)
  end
  local words = reason == nil and "deferred" or "deferred: " .. faults.describe(reason)
  decide(attempt, errors.new("deferred", words, { retry_after = math.max(SHORTEST_DEFERRAL, seconds) }))
end

---@class moonpost.StepOptions
---@field once? boolean|"strict" An unknown outcome stops the message instead of repeating the step. "strict" takes any HTTP 5xx for one.
---@field undo? fun(result: any, idempotency_key: string): any, any What `msg:undo` calls.

---Runs `fn` until it has succeeded once; later attempts get its result without running it.
---@generic T
---@param name string
---@param fn fun(idempotency_key: string): T, any
---@param options? moonpost.StepOptions
---@return T result As it comes back from JSON.
function Message:step(name, fn, options)
  return steps.run(attempt_of(self, "step"), name, fn, options, stop)
end

---Parks the message for a while. Like each wait, it commits what is staged, and the handler later runs again from the top.
---@param name string
---@param span moonpost.Duration|{ at: number } Or until a time in Unix seconds.
function Message:sleep(name, span)
  waits.sleep(attempt_of(self, "sleep"), name, span, stop)
end

---Parks the message until an event of the consumer's `awaits` comes for a key. One that came before counts.
---@param name string
---@param options { event: string|string[], key: string|integer, timeout?: moonpost.Duration }
---@return moonpost.Event? event Nil at the timeout.
function Message:wait(name, options)
  return waits.wait(attempt_of(self, "wait"), name, options, stop)
end

---Sends a message for each item, and parks this one until each of those is done or has failed for good.
---@param name string
---@param route string
---@param list any[]
---@param options? { timeout?: moonpost.Duration }
---@return moonpost.Gathered
function Message:gather(name, route, list, options)
  return gather.run(attempt_of(self, "gather"), name, route, list, options, stop)
end

---Ends the run, even under `pcall`, and calls the `undo` of each finished step, last first.
---@param reason? any
function Message:undo(reason)
  undo.begin(attempt_of(self, "undo"), reason, stop)
end

---Runs `fn` in a SQL transaction that commits once for this message. Later runs get its result, and stage its sends
---and writes again, without running it.
---@generic T
---@param name string
---@param fn fun(tx: moonpost.Tx): T, any It runs again after a deadlock or a lost connection.
---@param options? { database?: string } One of the app's `databases`.
---@return T result As it comes back from JSON.
function Message:transaction(name, fn, options)
  local attempt = attempt_of(self, "transaction")
  schema.callable(fn, "msg:transaction: the second argument")
  return transaction.run({ attempt }, name, function(tx)
    return fn(tx)
  end, options, stop)
end

---@type table<string, fun(self: moonpost.Message, attempt: moonpost.Attempt): any>
local LAZY = {}

function LAZY.properties(_, attempt)
  local delivery = attempt.delivery
  -- Each attempt gets a table of its own, since a handler may change it.
  local decoded = delivery.decoded or native.amqp.decode_properties(delivery.properties, false, 255)
  delivery.decoded = nil
  return Headers.visible(decoded)
end

---@param self any
function LAZY.headers(self)
  return self.properties.headers
end

function LAZY.key(self, attempt)
  local delivery, fn = attempt.delivery, attempt.consumer.spec.key
  if delivery.taken or attempt.ended or not fn then
    return delivery.key
  end
  -- A consumer without lines has no other use for the key, so it is made only if the handler asks.
  rawset(self, "key", delivery.key or false)
  local key = fn(self)
  return key ~= nil and outgoing.key(key) or nil
end

function LAZY.data(self, attempt)
  local delivery, app = attempt.delivery, attempt.generation.app
  if app.consumers[delivery.consumer].reads then
    return reading.data(self, attempt)
  end
  local data, reason = content.decode(delivery.body, delivery.properties, app.limits)
  return reason and reading.reject(attempt, reason) or data
end

LAZY.content, LAZY.envelope = reading.content, reading.envelope

local INTERNAL = { new = true, list = true, stop = true }
Message.stop = stop

local META = {
  __name = "moonpost.Message",
  __index = function(self, key)
    local lazy = LAZY[key]
    if not lazy then
      return not INTERNAL[key] and Message[key] or nil
    end
    local value = lazy(self, self[ATTEMPT])
    self[key] = value
    return value
  end,
}

---@param attempt moonpost.Attempt
---@return moonpost.Message
function Message.new(attempt)
  local delivery = attempt.delivery
  return setmetatable({
    id = delivery.name or delivery.id,
    routing_key = delivery.routing_key,
    attempt = attempt.number,
    body = delivery.body,
    [ATTEMPT] = attempt,
  }, META)
end

---What a batch handler gets: a list of messages.
---@class moonpost.Messages: { [integer]: moonpost.Message }
local Messages = {}

local LIST_META = { __name = "moonpost.Messages", __index = Messages }

---`msg:transaction` for the whole list, in one SQL transaction. It is not run if no message is fresh.
---@generic T
---@param name string
---@param fn fun(tx: moonpost.Tx, fresh: moonpost.Message[]): T, any `fresh` leaves out those that were done before.
---@param options? { database?: string }
---@return T result
function Messages:transaction(name, fn, options)
  if not rawequal(getmetatable(self), LIST_META) then
    errors.raise("invalid", "write msgs:transaction(...), with a colon")
  end
  schema.callable(fn, "msgs:transaction: the second argument")
  local list, messages = {}, {}
  for index, msg in ipairs(self) do
    list[index] = attempt_of(msg, "transaction")
    messages[list[index]] = msg
  end
  return list[1]
    and transaction.run(list, name, function(tx, attempts)
      local fresh = {}
      for index, attempt in ipairs(attempts) do
        fresh[index] = messages[attempt]
      end
      return fn(tx, fresh)
    end, options, stop)
end

---@param scope moonpost.Attempt That of a list.
---@return moonpost.Messages
function Message.list(scope)
  local list = {}
  for index, attempt in ipairs(scope.list) do
    list[index] = Message.new(attempt)
  end
  return setmetatable(list, LIST_META)
end

return Message
