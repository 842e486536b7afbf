-- The failed role: what happens to a message once roles/consumer.lua or roles/producer.lua has given up on it.
--
--   store     takes its notice from the failed queue, and keeps it as a record of status `failed`
--   hooks     calls `on_failed` for that record, and `on_recovered` once it has turned to `success`
--   replay    sends the message again in the next round, while the record is `replaying`
--   discard   deletes the record, and with it the message's attempts and steps
--
--   failed ──replay──▶ replaying ──the consumer's commit, or a send's confirm or receipts──▶ success
--      ▲                   │
--      └───────────────────┘ the new round's notice; or the scanner, if the copy was lost
--
-- A worker with this role stores and calls the hooks. Replay and discard are an operator's, and run in any process.

local Headers = require "moonpost.message.headers"
local Hooks = require "moonpost.roles.failed.hooks"
local Notice = require "moonpost.message.notice"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local outgoing = require "moonpost.message.outgoing"
local reply = require "moonpost.message.reply"
local trace_context = require "moonpost.trace_context"
local text = require "moonpost.text"

local HOOK_SECONDS, HOOK_RETRY = 30, { 1, 10, 60, 300, 1800, 3600 }

---@class moonpost.FailedNeeds
---@field loop moonpost.Loop
---@field events moonpost.Events
---@field origin moonpost.Origin
---@field partitions integer
---@field failures moonpost.Failures
---@field control moonpost.Control
---@field lines moonpost.Lines
---@field publisher moonpost.Publisher
---@field take_queue moonpost.TakeQueue
---@field hand_on fun(envelopes: moonpost.Envelope[]) The producer's.
---@field deadline fun(): number When a call that starts now should stop waiting for a server.

---@class moonpost.Failed: moonpost.Part, moonpost.FailedNeeds
---@field package generation moonpost.Generation
---@field package queue moonpost.OwnQueue
---@field package hooks moonpost.Hooks
local Failed = {}
Failed.__index = Failed

-- Store --------------------------------------------------------------------------------------------------------------

---The notice is acked when this returns. The ledger decides in one script what it means for the record:
---
---  failed     it is the first notice, or the one that ends a replay. A call of `on_failed` is now owed.
---  success    another copy of the message has committed meanwhile.
---  resent     the id was sent again while its record is unresolved. That does not run, but is counted.
---  replaced   the same with another body, which is kept beside the original for the next replay.
---  ignored    it repeats a notice, or is from an earlier round.
---@package
---@param parcel string
---@return string? defect
function Failed:store(parcel)
  local notice, defect = Notice.read(parcel)
  if not notice then
    return defect
  end
  self.events:emit("stored", notice, self.failures:store(notice, parcel))
  self.hooks:wake()
end

-- Hooks --------------------------------------------------------------------------------------------------------------

---Makes one call that a record is owed. The debt stands in the ledger, so a hook that fails, or whose worker dies, is
---called again, and holds up nothing but the later calls for the same record. failed/hooks.lua finds what is due.
---@package
---@param owed moonpost.OwedHook
function Failed:call_hook(owed)
  local generation, record, retry_in = self.generation, self.failures:get(owed.ref), nil
  local hook = generation.app[owed.hook]
  if not hook then
    return self.failures:settle_hook(owed, 0) -- A reload has just removed it, but another worker may have it.
  elseif record then
    local failure = self.failures:detail(record, generation.app.limits)
    failure.status = owed.hook == "on_failed" and "failed" or "success"
    local scope = generation:scope(HOOK_SECONDS)
    scope.traceparent = trace_context.read(failure.headers or {})
    local fault = faults.outcome(generation:call(scope, hook, failure))
    if fault then
      retry_in = HOOK_RETRY[math.min(owed.failures + 1, #HOOK_RETRY)]
      self.events:emit("hook_failed", record, { hook = owed.hook, reason = fault.text, wait = retry_in })
    end
  end
  self.failures:settle_hook(owed, retry_in)
end

-- Replay -------------------------------------------------------------------------------------------------------------

---A copy for the consumer that failed, and no other. Its round gives it fresh attempts; its finished steps stay done.
---@package
---@param record moonpost.FailureRecord
---@param notice moonpost.Notice
---@return moonpost.Envelope
function Failed:copy_for_consumer(record, notice)
  local spec = self.generation.app.consumers[record.consumer]
    or errors.raise("invalid", "the app has no consumer %s", text.quote(record.consumer))
  local message = { id = notice.message_id, routing_key = notice.routing_key or "" }
  message.properties, message.body = notice.properties, notice.body
  message.round, message.replay_of = record.round + 1, record.ref
  local copy = Headers.copy(message, spec.queue)
  -- It goes straight to its place in its key's line. The queue may not be read while that line is full.
  copy.intent = spec.keyed and notice.key and { consumer = spec.name, key = notice.key, name = notice.digest } or nil
  copy.retry_of = not copy.intent and spec.name or nil
  return copy
end

---A send that never got through goes out anew on its route, as that route stands now.
---@package
---@param record moonpost.FailureRecord
---@param notice moonpost.Notice
---@return moonpost.Envelope
function Failed:send_for_route(record, notice)
  local app = self.generation.app
  local route = app.routes[record.route] or reply.route(record) --[[@as moonpost.RouteSpec]]
  if not route or (notice.hollow and not route.resend) then
    local lack = route and " with a `resend` hook" or ""
    errors.raise("invalid", "the app has no route %s%s", text.quote(record.route), lack)
  end
  local envelope = outgoing.again(self.origin, app, route, record.id, notice.properties, notice.body)
  envelope.round, envelope.hollow = record.round + 1, notice.hollow
  envelope.failure = (record.stage == "publish" or not envelope.check) and record.ref or nil
  return envelope
end

---@param reason string
---@return nil
---@return moonpost.Error
local function refuse(reason)
  return nil, errors.new("invalid", reason)
end

---One script raises the record's round, makes it `replaying`, and puts the message in the outbox. From there it travels
---like any other. Like `discard`, this raises if Redis stays away.
---@param record moonpost.FailureRecord
---@param step? "happened"|"rerun" What to take an uncertain step for.
---@param dry_run? boolean
---@param edit? fun(notice: moonpost.Notice): moonpost.Notice Corrects the message's body, or raises.
---@param undo? string Why its undos are to be called, in place of going on.
---@return true?
---@return moonpost.Error? err Why this record cannot be replayed.
function Failed:replay(record, step, dry_run, edit, undo)
  if record.status == "success" then
    return refuse "it has already succeeded"
  elseif record.stage == "write" then
    return refuse "its message is committed, so a refused write can only be discarded"
  elseif edit and record.status == "replaying" then
    return refuse "it is being replayed with its old body (wait until it has succeeded or failed again)"
  elseif record.uncertain and not step then
    local name = text.quote(record.uncertain)
    return refuse(("step %s is uncertain: say whether it happened, or should run again"):format(name))
  end
  local notice = self.failures:next_message(record, self.deadline())
  if not (notice and (record.consumer or record.route)) then
    return refuse "its message is damaged, so it can only be discarded"
  end
  local made, envelope = pcall(function()
    notice = edit and edit(notice) or notice
    return (record.consumer and self.copy_for_consumer or self.send_for_route)(self, record, notice)
  end)
  if not made then
    return refuse(tostring(envelope))
  elseif dry_run then
    return true
  end
  envelope.at = self.origin.host.time()
  envelope.delay = not (envelope.intent or self.publisher:await_room()) and 0 or nil
  if not self.failures:replay(record, envelope, step, self.deadline(), edit and notice, undo) then
    return nil, errors.new("conflict", "it has changed meanwhile")
  end
  self.hand_on { envelope }
  return true
end

-- Discard ------------------------------------------------------------------------------------------------------------

---@package
---@param consumer string
---@return boolean
function Failed:is_removed(consumer)
  local known = self.generation.app.consumers[consumer] ~= nil
  for _, report in ipairs(known and {} or self.control:workers(self.deadline())) do
    known = known or report.consumers[consumer] ~= nil
  end
  return not known
end

---After a discard the same id runs as a new message. A replay's copy would do so too, and repeat its finished steps, so
---a `replaying` record is refused. But the replay for a removed consumer never ends: that record goes, and the ledger
---closes its round, so that the copy does not run even if the consumer comes back.
---@param record moonpost.FailureRecord
---@param dry_run? boolean
---@return true?
---@return moonpost.Error?
function Failed:discard(record, dry_run)
  if record.status == "replaying" and not (record.consumer and self:is_removed(record.consumer)) then
    local reason = "it is being replayed, and that cannot be called back (wait until it has succeeded or failed again)"
    return nil, errors.new("conflict", reason)
  elseif dry_run then
    return true
  end
  local spec = self.generation.app.consumers[record.consumer]
  local notice = spec and spec.ordered and self.failures:notice(record.ref, "notice", self.deadline())
  if not self.failures:discard(record, self.deadline()) then
    return nil, errors.new("conflict", "it has changed meanwhile")
  elseif notice and notice.key then
    self.lines:release(spec.name, notice.key, notice.digest, self.deadline())
  end
  return true
end

-- The part -----------------------------------------------------------------------------------------------------------

---Enough to replay and discard.
---@param needs moonpost.FailedNeeds Becomes the role.
---@param generation moonpost.Generation
---@return moonpost.Failed
function Failed.new(needs, generation)
  local self = setmetatable(needs, Failed) --[[@as moonpost.Failed]]
  self.generation = generation
  return self
end

---Begins to store, and to call the hooks.
---@return moonpost.Failed
function Failed:start()
  self.hooks = Hooks.start(self, self.generation.app, HOOK_SECONDS, function(owed)
    self:call_hook(owed)
  end)
  self.queue = self.take_queue("failed", function(parcel)
    return self:store(parcel)
  end)
  return self
end

---@param app moonpost.AppSpec
---@param generation moonpost.Generation
function Failed:apply(app, generation)
  self.generation = generation
  self.hooks:apply(app)
end

---@return boolean
---@return moonpost.Error?
function Failed:ready()
  return self.queue:ready()
end

function Failed:stop()
  self.queue:stop()
  self.hooks:stop()
end

---@return boolean
function Failed:idle()
  return self.queue:idle() and self.hooks:idle()
end

return Failed
