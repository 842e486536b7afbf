-- The producer: takes a message from `send` to the broker's confirm.
--
--   send      records it in the outbox, and returns. From here on it cannot be lost.
--   publish   hands it to the broker.
--   settle    on a confirm, forgets the record. If the broker is away, leaves the record to a scanner, free of charge.
--   retry     on a nack or a return, counts an attempt and leaves the record to a scanner for later.
--   fail      when the route's retries are used up, reports it to the failed queue, and then forgets the record.
--
-- A scanner and a message table enter at `publish`. A route with check delivery needs no record: see producer/checks.lua.
-- A send with `key` or `debounce` first takes a step in the ledger: see producer/intents.lua.

local Headers = require "moonpost.message.headers"
local Intents = require "moonpost.roles.producer.intents"
local Item = require "moonpost.message.item"
local Notice = require "moonpost.message.notice"
local Outbox = require "moonpost.ledger.outbox"
local Parcel = require "moonpost.message.parcel"
local errors = require "moonpost.errors"
local queues = require "moonpost.message.queues"
local task = require "moonpost.async.task"

-- For our own hops, whose last wait repeats for ever, and for a route that the app no longer has.
local OWN_RETRY = { 1, 3, 10 }

---Where messages are kept until the broker has them: the outbox, or a message table.
---@class moonpost.Home
---@field take fun(self: any, envelopes: moonpost.Envelope[]) They are being published.
---@field forget fun(self: any, envelopes: moonpost.Envelope[]) The broker has them.
---@field leave fun(self: any, envelope: moonpost.Envelope) The broker is away.
---@field postpone fun(self: any, envelope: moonpost.Envelope, reason: string) It was refused; `delay` says until when.
---@field drop fun(self: any, envelope: moonpost.Envelope, reason: string) It has failed for good, and that is reported.

---@class moonpost.ProducerNeeds
---@field loop moonpost.Loop
---@field events moonpost.Events
---@field ledger moonpost.Ledger
---@field failures moonpost.Failures
---@field lines moonpost.Lines
---@field workflows moonpost.Workflows
---@field publisher moonpost.Publisher
---@field checks moonpost.Checks
---@field refuse_intent fun(intent: moonpost.Intent): moonpost.Error? While a worker is live that would undo it. Waits.
---@field deadline fun(): number When a call that starts now should stop waiting for a server.

---@class moonpost.Producer: moonpost.ProducerNeeds
---@field outbox moonpost.Outbox
---@field intents moonpost.Intents
---@field package app moonpost.AppSpec
---@field package chores integer
local Producer = {}
Producer.__index = Producer

---@param needs moonpost.ProducerNeeds Becomes the producer.
---@param app moonpost.AppSpec
---@return moonpost.Producer
function Producer.new(needs, app)
  local self = setmetatable(needs, Producer) --[[@as moonpost.Producer]]
  self.app, self.chores = app, 0
  self.outbox = Outbox.new(self.ledger, app.limits.outbox, {
    before_put = function(envelopes)
      self:pace(envelopes)
    end,
    on_put = function(envelopes, err)
      self:recorded(envelopes, err)
    end,
  })
  self.intents = Intents.new {
    loop = self.loop,
    events = self.events,
    lines = self.lines,
    workflows = self.workflows,
    outbox = self.outbox,
    publisher = self.publisher,
    publish = function(envelopes, home)
      self:publish(envelopes, home)
    end,
    fail = function(envelope, stage, reason)
      self:fail(envelope, stage, reason)
    end,
  }
  return self
end

---@param app moonpost.AppSpec
function Producer:apply(app)
  self.app, self.outbox.limit = app, app.limits.outbox
end

---Starts a task that a clean stop waits for.
---@package
---@param fn fun()
function Producer:chore(fn)
  self.chores = self.chores + 1
  self.loop:spawn(function()
    fn()
    self.chores = self.chores - 1
  end)
end

---Waits until a new message is accepted.
---@param envelope moonpost.Envelope
---@param confirm? boolean Also wait for the broker.
---@return true?
---@return moonpost.Error?
function Producer:send(envelope, confirm)
  local intent = envelope.intent
  local refusal = intent and self.refuse_intent(intent)
  if refusal then
    return nil, refusal
  elseif (intent or envelope.check) and not (envelope.delay or envelope.due_at) then
    return self:send_unrecorded(envelope)
  elseif confirm then
    envelope.confirming = {}
  end
  envelope.deadline = self.deadline()
  self.outbox:put(envelope)
  local accepted, err = task.wait(envelope)
  if accepted and confirm then
    return self:await_confirm(envelope)
  end
  return accepted, err
end

---Comes before a send with an intent is staged. Waits.
---@param envelope moonpost.Envelope
---@return moonpost.Error?
function Producer:prepare_intent(envelope)
  local refusal = self.refuse_intent(envelope.intent)
  return refusal or envelope.intent.debounce and self.outbox:draw_ticket(envelope, self.deadline())
end

---For a send that needs no outbox record, since its intent or its check keeps it safe.
---@package
---@param envelope moonpost.Envelope
---@return true?
---@return moonpost.Error?
function Producer:send_unrecorded(envelope)
  local sent, err
  if envelope.intent then
    sent, err = self.intents:forward(envelope, self.deadline())
  else
    sent, err = self.checks:send(envelope, self.deadline())
  end
  if sent then
    self.events:emit("accepted", { envelope })
  else
    self.events:emit("not_accepted", { envelope }, err)
  end
  if sent and not envelope.intent then
    self.events:emit("confirmed", { envelope })
  end
  return sent, err
end

---Holds new sends back while the broker is behind. If it is away or stalled they are left to the scanners instead.
---@package
---@param envelopes moonpost.Envelope[]
function Producer:pace(envelopes)
  local publisher = self.publisher
  local half_time_left = 2 * envelopes[1].deadline > self.loop.now() + self.deadline()
  if not ((half_time_left or publisher:has_room()) and publisher:await_room()) then
    for _, envelope in ipairs(envelopes) do
      envelope.delay = envelope.delay or not (envelope.due_at or envelope.confirming) and 0 or nil
    end
  end
end

---A queue writes and delivers messages that reach it together as one batch, which also makes its consumer's claims few.
---@param envelopes moonpost.Envelope[] Their senders are all waiting, so they have no order among themselves.
---@return moonpost.Envelope[] sorted Those of each route side by side.
local function by_route(envelopes)
  local lists, list_of, count = {}, {}, 0
  local route, list
  for index = 1, #envelopes do
    local envelope = envelopes[index]
    if envelope.route ~= route then
      route = envelope.route --[[@as string]]
      list = list_of[route] or {}
      count, list_of[route] = #list, list
      lists[#lists + 1] = count == 0 and list or nil
    end
    count = count + 1
    list[count] = envelope
  end
  for index = 2, #lists do
    table.move(lists[index], 1, #lists[index], #lists[1] + 1, lists[1])
  end
  return lists[1]
end

---@package
---@param envelopes moonpost.Envelope[]
---@param err moonpost.Error?
function Producer:recorded(envelopes, err)
  if not err then
    self.events:emit("accepted", envelopes)
    self:hand_on(by_route(envelopes), true)
  else
    self.events:emit("not_accepted", envelopes, err)
  end
  local wake, accepted = task.wake, not err or nil
  for index = 1, #envelopes do
    wake(envelopes[index], accepted, err)
  end
end

---Hands on records that were just written: to the broker if they are due and it has room, else to the scanners.
---@param envelopes moonpost.Envelope[]
---@param paced? boolean They have waited for room already.
function Producer:hand_on(envelopes, paced)
  local room = paced or (self.publisher:usable() and self.publisher:has_room(true))
  local due, count, soonest = {}, 0, math.huge
  for index = 1, #envelopes do
    local envelope = envelopes[index]
    local wait = envelope.due_at and envelope.due_at - self.loop.host.time() or envelope.delay
    if not wait and (room or envelope.intent) then
      count = count + 1
      due[count] = envelope
    else
      soonest = math.min(soonest, wait or Outbox.GRACE_SECONDS)
    end
  end
  if soonest < math.huge then
    self.events:emit("due", soonest)
  end
  self:publish(due, self.outbox)
end

---Records a message whose sender can no longer be told of a refusal, and hands it on.
---@param envelope moonpost.Envelope
function Producer:park(envelope)
  self.outbox:park(envelope)
  self:hand_on { envelope }
end

---Does not wait.
---@param envelopes moonpost.Envelope[]
---@param home moonpost.Home
function Producer:publish(envelopes, home)
  local function settle(settled, outcome, reason)
    self:settle(settled, home, outcome, reason)
  end
  home:take(envelopes)
  local plain, count = {}, 0
  for index = 1, #envelopes do
    local envelope = envelopes[index]
    if envelope.intent then
      local forwarding = {}
      envelope.forwarding = forwarding
      self:chore(function()
        self.intents:forward(envelope)
        home:forget { envelope }
        forwarding.done = true
        task.wake(forwarding)
      end)
    elseif envelope.check then
      self:chore(function()
        local _, err = self.checks:send(envelope, self.deadline())
        local outcome = err and (err.code == "refused" and "refused" or "away") or "confirmed"
        settle({ envelope }, outcome, err and err.message)
      end)
    else
      count = count + 1
      plain[count] = envelope
    end
  end
  self.publisher:publish(plain, settle)
end

---@package
---@param envelopes moonpost.Envelope[]
---@param home moonpost.Home
---@param outcome moonpost.Outcome
---@param reason? string
function Producer:settle(envelopes, home, outcome, reason)
  local finished, count = {}, 0
  for index = 1, #envelopes do
    local envelope = envelopes[index]
    if outcome == "away" then
      home:leave(envelope)
    elseif outcome == "refused" then
      self:chore(function()
        self:retry(envelope, home, reason or "")
      end)
    elseif envelope.failure then
      self:chore(function()
        self.failures:resolve(envelope.failure)
        home:forget { envelope }
      end)
    else
      count = count + 1
      finished[count] = envelope
    end
    local waiter = envelope.confirming
    if waiter then
      waiter.outcome, waiter.reason = outcome, reason
      task.wake(waiter)
    end
  end
  if outcome == "confirmed" then
    self.events:emit("confirmed", envelopes)
    home:forget(finished)
    if reason then
      self.events:emit("unwanted", envelopes[1])
    end
  end
end

---@package
---@param envelope moonpost.Envelope
---@param home moonpost.Home
---@param reason string
function Producer:retry(envelope, home, reason)
  local route, attempts = self.app.routes[envelope.route], (envelope.attempts or 0) + 1
  local wait = (route and route.retry or OWN_RETRY)[attempts] or not envelope.route and OWN_RETRY[#OWN_RETRY] or nil
  envelope.attempts, envelope.delay, envelope.due_at = math.min(attempts, 255), wait, nil
  local consumer = self.app.consumers[envelope.retry_of]
  if consumer then
    envelope.routing_key = consumer.queue -- The queue that it was parked for may have been replaced and deleted.
  end
  self.events:emit("refused", envelope, { reason = reason, wait = wait })
  if wait then
    home:postpone(envelope, reason)
    self.events:emit("due", wait)
  else
    -- The replay of a failed check must end in the record that it came from, which else stays `replaying`.
    self:fail(envelope, envelope.round and not envelope.failure and "check" or "publish", reason)
    home:drop(envelope, reason)
  end
end

---Waits until the sends with a key that a commit has staged are in their lines, whoever made that commit.
---@param consumer string
---@param digest string
---@param sends? moonpost.Envelope[] What this process has staged for it.
function Producer:await_follow_up(consumer, digest, sends)
  local ours = false
  for _, envelope in ipairs(sends or {}) do
    local forwarding = envelope.forwarding
    if forwarding and not forwarding.done then
      task.wait(forwarding)
    end
    ours = ours or forwarding ~= nil
  end
  for _, envelope in ipairs(ours and {} or self.outbox:follow_up(consumer, digest)) do
    self.intents:forward(envelope)
    self.outbox:forget { envelope }
  end
  self.outbox:drop_follow_up(consumer, digest)
end

---Gives up on a send, and waits until its failure is reported.
---@param envelope moonpost.Envelope With an id.
---@param stage "publish"|"check"
---@param reason string
function Producer:fail(envelope, stage, reason)
  envelope.id = envelope.id or self.ledger.ids:uuid()
  local notice = Notice.of_send(envelope, stage, reason)
  self.events:emit("send_failed", notice)
  self:report(notice)
end

---Waits until a notice is safe: in the failed queue or, should the broker refuse it, in the failed store. If its message
---is an item, its gather hears of that too.
---@param notice moonpost.Notice
function Producer:report(notice)
  local parcel = Notice.write(notice)
  if not self.publisher:send(Parcel.address(queues.name(self.app.name, "failed"), parcel)) then
    self.events:emit("stored", notice, self.failures:store(notice, parcel))
  end
  self.workflows:report(Headers.item(notice.properties), Item.failed(notice.error))
end

---@package
---@param envelope moonpost.Envelope
---@return true?
---@return moonpost.Error?
function Producer:await_confirm(envelope)
  local publisher, now, waiter = self.publisher, self.loop.now, envelope.confirming --[[@as table]]
  while now() < envelope.deadline do
    if waiter.outcome == "confirmed" then
      return true
    elseif waiter.outcome == "refused" then
      local message = "RabbitMQ refused message %s, which stays in the outbox and is tried again: %s"
      return nil, errors.new("refused", message:format(envelope.id, waiter.reason), { id = envelope.id })
    elseif not waiter.outcome then
      task.wait(waiter, envelope.deadline - now())
    elseif publisher:usable() then
      waiter.outcome = nil
      self:publish({ envelope }, self.outbox)
    else
      publisher.changed:wait(envelope.deadline - now())
    end
  end
  local message = "RabbitMQ has not confirmed message %s in time; it stays in the outbox and will be delivered"
  return nil, errors.new("unavailable", message:format(envelope.id), { id = envelope.id, uncertain = true })
end

---Whether nothing is left that this process could still finish.
---@return boolean
function Producer:flushed()
  local publisher = self.publisher
  if publisher.count > 0 and publisher:usable() then
    return false
  end
  local busy = publisher:usable() and (self.chores > 0 or not self.intents:idle())
  return (self.outbox.forgetting == 0 and not busy) or self.ledger.redis.link.trouble ~= nil
end

return Producer
