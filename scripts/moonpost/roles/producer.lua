-- The producer, for outbox delivery: record in Redis, publish, and on the broker's confirm delete the record.
--
-- A nack or a return counts an attempt and moves the record's due time back; being disconnected or blocked counts
-- none. When its route's retries are used up, the record is addressed to the failed queue instead.

local Outbox = require "moonpost.ledger.outbox"
local checks = require "moonpost.roles.producer.checks"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local queues = require "moonpost.message.queues"
local task = require "moonpost.async.task"
local text = require "moonpost.text"
local wire = require "moonpost.message.wire"

-- For our own hops, whose last wait repeats for ever, and for a route that the app no longer has.
local OWN_RETRY = { 1, 3, 10 }

---@class moonpost.Producer
---@field outbox moonpost.Outbox
---@field on_due? fun(seconds: number) Tells this process's scanner of a record that it will have to take.
---@field counts { accepted: integer, confirmed: integer, refused: integer }
---@field package worker moonpost.Worker
---@field package publisher moonpost.Publisher
---@field package chores integer
---@field package settled fun(envelope: moonpost.Envelope, outcome: moonpost.Outcome, reason: string?)
local Producer = {}
Producer.__index = Producer

---@param worker moonpost.Worker
---@return moonpost.Producer
function Producer.new(worker)
  local counts = { accepted = 0, confirmed = 0, refused = 0 }
  local self = setmetatable({ worker = worker, publisher = worker.publisher, chores = 0, counts = counts }, Producer)
  self.outbox = Outbox.new(worker.ledger, worker.app.limits.outbox, function(envelopes)
    self:pace(envelopes)
  end, function(envelope, err)
    self:recorded(envelope, err)
  end)
  function self.settled(envelope, outcome, reason)
    self:settle(envelope, outcome, reason)
  end
  return self
end

---Adds an event to the timeline of a message whose route is traced.
---@param envelope moonpost.Envelope
---@param event string
---@param detail? string
function Producer:trace(envelope, event, detail)
  local route = self.worker.app.routes[envelope.route]
  if route and route.trace and envelope.id then
    self.worker.timeline:add(
      envelope.id,
      { event = event, route = route.name, detail = detail, worker = self.worker.id }
    )
  end
end

---Starts work on a record that a clean stop waits for.
---@package
---@param fn fun()
function Producer:chore(fn)
  self.chores = self.chores + 1
  self.worker.loop:spawn(function()
    fn()
    self.chores = self.chores - 1
  end)
end

---Publishes a message that needs no record of ours, with its check if it has one, and waits for the confirms.
---@param envelope moonpost.Envelope
---@param deadline? number
---@return true?
---@return moonpost.Error? err Of code "refused", or "unavailable" once the deadline has passed.
function Producer:transmit(envelope, deadline)
  if envelope.extras and envelope.extras.check then
    return checks.send(self.worker, envelope, deadline)
  end
  return self.publisher:send(envelope, deadline)
end

---Transmits a message whose sender can no longer be told of a refusal, and leaves it to the outbox after one.
---@param envelope moonpost.Envelope
function Producer:entrust(envelope)
  if not self:transmit(envelope) then
    self.outbox:park(envelope)
    self:hand_on(envelope)
  end
end

---Publishes a message that has its record in the outbox. Does not wait.
---@param envelope moonpost.Envelope
function Producer:dispatch(envelope)
  self.outbox.in_flight[envelope.token], envelope.settled = true, self.settled
  if not (envelope.extras and envelope.extras.check) then
    return self.publisher:publish(envelope)
  end
  self:chore(function()
    local _, err = self:transmit(envelope, self.worker:deadline())
    self:settle(envelope, err and (err.code == "refused" and "refused" or "away") or "confirmed", err and err.message)
  end)
end

---Hands on a record that was just written: to the broker if it is due and there is room, else to the scanners.
---@param envelope moonpost.Envelope
function Producer:hand_on(envelope)
  local due = envelope.due
  if not due and self.publisher:usable() and self.publisher:has_room(true) then
    self:dispatch(envelope)
  elseif self.on_due then
    due = due or Outbox.GRACE_MILLISECONDS
    self.on_due(due >= 1e12 and due / 1000 - self.worker.host.time() or due / 1000)
  end
end

---Holds new sends back while the broker is behind. If it is away or stalled they are left to the scanners instead.
---@package
---@param envelopes moonpost.Envelope[]
function Producer:pace(envelopes)
  local publisher, worker = self.publisher, self.worker
  local half_time_left = 2 * envelopes[1].deadline > worker.loop.now() + worker:deadline()
  if not ((half_time_left or publisher:has_room()) and publisher:await_room()) then
    for _, envelope in ipairs(envelopes) do
      envelope.due = envelope.due or (not envelope.confirming and 0 or nil)
    end
  end
end

---@package
---@param envelope moonpost.Envelope
---@param err moonpost.Error?
function Producer:recorded(envelope, err)
  if not err then
    self.counts.accepted = self.counts.accepted + 1
    self:trace(envelope, "accepted")
    if envelope.due then
      self:hand_on(envelope)
    elseif not envelope.confirming then
      self:dispatch(envelope)
    end
  end
  task.wake(envelope, not err or nil, err)
end

---@package
---@param envelope moonpost.Envelope
---@return true?
---@return moonpost.Error?
function Producer:await_confirm(envelope)
  local publisher, now, waiter = self.publisher, self.worker.loop.now, envelope.confirming --[[@as table]]
  while now() < envelope.deadline do
    if waiter.outcome == "confirmed" then
      return true
    elseif waiter.outcome == "refused" then
      local message = "RabbitMQ refused message %s, which stays in the outbox and is tried again: %s"
      return nil, errors.new("refused", message:format(envelope.id, waiter.reason), { id = envelope.id })
    elseif self.outbox.in_flight[envelope.token] then
      task.wait(waiter, envelope.deadline - now())
    elseif publisher:usable() then
      self:dispatch(envelope)
    else
      publisher.changed:wait(envelope.deadline - now())
    end
  end
  local message = "RabbitMQ has not confirmed message %s in time; it stays in the outbox and will be delivered"
  return nil, errors.new("unavailable", message:format(envelope.id), { id = envelope.id, uncertain = true })
end

---Waits until a new message is accepted.
---@param envelope moonpost.Envelope
---@param confirm? boolean Also wait for the broker.
---@return true?
---@return moonpost.Error?
function Producer:send(envelope, confirm)
  if envelope.extras and not envelope.due then
    local sent, err = self:transmit(envelope, self.worker:deadline())
    if sent then
      self.counts.accepted = self.counts.accepted + 1
      self:trace(envelope, "confirmed")
    end
    return sent, err
  end
  envelope.deadline, envelope.confirming = self.worker:deadline(), confirm and {} or nil
  self.outbox:put(envelope)
  local accepted, err = task.wait(envelope)
  if accepted and confirm then
    return self:await_confirm(envelope)
  end
  return accepted, err
end

---The failure notice of a send, addressed to the failed queue.
---@param envelope moonpost.Envelope
---@param stage "publish"|"check"
---@param reason string
---@return moonpost.Envelope
function Producer:notice(envelope, stage, reason)
  local id = envelope.id or self.worker:uuid()
  ---@type moonpost.Notice
  local notice = {
    stage = stage,
    id = id,
    digest = wire.identity(envelope.route or "", id),
    error = text.clip(reason, 2000),
    round = envelope.extras and envelope.extras.round,
    route = envelope.route,
    exchange = envelope.exchange,
    routing_key = envelope.routing_key,
    attempts = envelope.attempts,
    extras = envelope.extras,
  }
  self:trace(envelope, "failed", notice.error)
  self.worker.log:error(
    "the send failed for good: " .. notice.error,
    { id = id, route = envelope.route, stage = stage }
  )
  return wire.note(queues.name(self.worker.app.name, "failed"), notice, envelope.properties, envelope.body)
end

---Waits until a failure notice is safe: in the failed queue, or, should the broker refuse it, in the failed store.
---@param note moonpost.Envelope
function Producer:report(note)
  if not self.publisher:send(note) then
    self.worker.failures:store(wire.open_parcel(note.body) --[[@as moonpost.Notice]], note.body)
  end
end

---Gives a record another content, and leaves it to the scanners.
---@param token string
---@param partition integer
---@param envelope moonpost.Envelope
---@param wait number
function Producer:readdress(token, partition, envelope, wait)
  envelope.token, envelope.partition, envelope.due = token, partition, duration.milliseconds(wait)
  self.outbox:replace(envelope)
  self.outbox.in_flight[token] = nil
  self:hand_on(envelope)
end

---@package
---@param envelope moonpost.Envelope
---@param reason string
function Producer:charge(envelope, reason)
  local worker, attempts = self.worker, (envelope.attempts or 0) + 1
  local route = worker.app.routes[envelope.route]
  local wait = (route and route.retry or OWN_RETRY)[attempts]
  local notice = envelope.routing_key == queues.name(worker.app.name, "failed") and wire.open_parcel(envelope.body)
  envelope.attempts = math.min(attempts, 255)
  if not wait and envelope.route then
    -- The replay of a failed check must end in the record that it came from, which else stays `replaying`.
    local extras = envelope.extras or {}
    local note = self:notice(envelope, extras.round and not extras.failure and "check" or "publish", reason)
    self:readdress(envelope.token, envelope.partition, note, 0)
  elseif not wait and notice then
    worker.failures:store(notice, envelope.body)
    self.outbox:forget(envelope)
  else
    wait = wait or OWN_RETRY[#OWN_RETRY]
    self:trace(envelope, "refused", reason)
    local fields = { id = envelope.id, route = envelope.route, attempt = attempts, retry_in = duration.format(wait) }
    worker.log:warn("the publish was refused: " .. reason, fields)
    self:readdress(envelope.token, envelope.partition, envelope, wait)
  end
end

---@package
---@param envelope moonpost.Envelope
---@param outcome moonpost.Outcome
---@param reason? string
function Producer:settle(envelope, outcome, reason)
  local failure = envelope.extras and envelope.extras.failure
  if outcome == "away" then
    self.outbox.in_flight[envelope.token] = nil
  elseif outcome == "refused" then
    self.counts.refused = self.counts.refused + 1
    self:chore(function()
      self:charge(envelope, reason or "")
    end)
  else
    self.counts.confirmed = self.counts.confirmed + 1
    self:trace(envelope, "confirmed")
    if failure then
      self:chore(function()
        self.worker.failures:resolve(failure)
        self.outbox:forget(envelope)
      end)
    else
      self.outbox:forget(envelope)
    end
  end
  local waiter = envelope.confirming
  if waiter then
    waiter.outcome, waiter.reason = outcome, reason
    task.wake(waiter)
  end
end

---Whether nothing is left that this process could still finish.
---@return boolean
function Producer:flushed()
  local publisher = self.publisher
  if publisher.count > 0 and publisher:usable() then
    return false
  end
  return self.outbox.forgetting + (publisher:usable() and self.chores or 0) == 0
    or self.worker.ledger.redis.link.trouble ~= nil
end

return Producer
