-- The event sink. The roles say once what has happened; the log, metrics, timeline, spans and test kit listen.
--
-- Listeners run inside the task that emits, and must not wait.

---Each event, with what its listeners get.
---@class moonpost.Listeners
---@field accepted? fun(envelopes: moonpost.Envelope[]) The sends can no longer be lost.
---@field not_accepted? fun(envelopes: moonpost.Envelope[], err: moonpost.Error) Their senders get this error.
---@field confirmed? fun(envelopes: moonpost.Envelope[])
---@field refused? fun(envelope: moonpost.Envelope, refusal: { reason: string, wait: number? }) By the broker.
---@field unwanted? fun(envelope: moonpost.Envelope) A reply is dropped, since its caller has gone.
---@field send_failed? fun(notice: moonpost.Notice)
---@field due? fun(seconds: number) A scanner will have an outbox record to publish by then.
---@field receipts? fun(receipts: moonpost.Receipt[], consumer: string)
---@field verified? fun(check: moonpost.DueCheck)
---@field unanswered? fun(check: moonpost.DueCheck)
---@field resent? fun(check: moonpost.DueCheck)
---@field not_resent? fun(check: moonpost.DueCheck, why: { reason: string, expected: boolean })
---@field anonymous? fun(delivery: moonpost.Delivery) It came without an id.
---@field prioritised? fun(delivery: moonpost.Delivery) It has a priority, and its queue was declared without any.
---@field parked? fun(delivery: moonpost.Delivery) It has joined its key's line.
---@field kept? fun(delivery: moonpost.Delivery) It is an event, and the ledger has it for the waits that want it.
---@field waiting? fun(delivery: moonpost.Delivery, wait: moonpost.JournalEntry) Its run has committed, and it is parked.
---@field started? fun(delivery: moonpost.Delivery, attempt: integer)
---@field step? fun(delivery: moonpost.Delivery, name: string)
---@field step_ended? fun(delivery: moonpost.Delivery, name: string)
---@field step_recorded? fun(delivery: moonpost.Delivery, name: string)
---@field ended? fun(delivery: moonpost.Delivery, seconds: number) Its handler has.
---@field done? fun(deliveries: moonpost.Delivery[]) Of one consumer. The `attempt` of one that is undone or cancelled has an `ending`.
---@field duplicate? fun(delivery: moonpost.Delivery, pending: boolean?) `pending`: another copy is still to be handled.
---@field retried? fun(delivery: moonpost.Delivery, failure: moonpost.AttemptFailure)
---@field failed? fun(delivery: moonpost.Delivery, failure: moonpost.AttemptFailure)
---@field excused? fun(delivery: moonpost.Delivery, failure: moonpost.AttemptFailure) The attempt is not counted.
---@field deferred? fun(delivery: moonpost.Delivery, failure: moonpost.AttemptFailure)
---@field key_held? fun(delivery: moonpost.Delivery) It has failed for good, and its key waits for it.
---@field crashed? fun(delivery: moonpost.Delivery, reason: string) It has failed for good by outliving its workers.
---@field write_refused? fun(delivery: moonpost.Delivery, reason: string)
---@field diverted? fun(delivery: moonpost.Delivery, reason: string) The broker refused its copy, so the outbox has it.
---@field stored? fun(notice: moonpost.Notice, outcome: moonpost.StoreOutcome) The failed store has taken a notice.
---@field lost? fun(loss: moonpost.Loss) A message has not come back from the broker.
---@field hook_failed? fun(record: moonpost.FailureRecord, failure: { hook: string, reason: string, wait: number })
---@field webhook? fun(name: string, outcome: moonpost.WebhookOutcome) A request to it has been answered.
---@field hook_owed? fun() A call of `on_failed` or `on_recovered` may be due.

---@class moonpost.Events
---@field private subscribers { name: string, listeners: moonpost.Listeners }[]
---@field private by_event table<string, function>
local Events = {}
Events.__index = Events

---@return moonpost.Events
function Events.new()
  return setmetatable({ subscribers = {}, by_event = {} }, Events)
end

---@param name string Whatever was subscribed under this name before is replaced.
---@param listeners moonpost.Listeners
function Events:subscribe(name, listeners)
  local place, by_event = #self.subscribers + 1, {}
  for index, subscriber in ipairs(self.subscribers) do
    place = subscriber.name == name and index or place
  end
  self.subscribers[place] = { name = name, listeners = listeners }
  for _, subscriber in ipairs(self.subscribers) do
    for event, listener in pairs(subscriber.listeners) do
      local earlier = by_event[event]
      by_event[event] = not earlier and listener
        or function(subject, detail)
          earlier(subject, detail)
          listener(subject, detail)
        end
    end
  end
  self.by_event = by_event
end

---@param event string A field of moonpost.Listeners.
---@param subject? any
---@param detail? any
function Events:emit(event, subject, detail)
  local listener = self.by_event[event]
  if listener then
    listener(subject, detail)
  end
end

return Events
