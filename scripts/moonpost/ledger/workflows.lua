-- Messages that have waited, from their first wait to their end. All of it lies in the partition of their identity:
--
--   waiting:<consumer>             each one's record: see message/workflow.lua
--   waiting:<consumer>:due         when a worker should next look at each
--   waiting:<consumer>:deadlines   when each wait for an event times out
--   waiting:<consumer>:events      how many wait for each list of events
--
-- A wait begins with a commit (redis/commit.lua). The claim's state then has the wait's token, and one of these phases:
--
--   O  opening   a worker has yet to ask for its events, or to send its items
--   T  timed     it ends at its due time, unless its items or an operator end it sooner
--   E  events    it is among the waiters of its key (ledger/awaited.lua)
--   R  ready     the wait is answered. The message runs from its record, for its retries too.
--   F  failed    a notice or a replay has the message, and only the journal is still needed
--
-- Every answer goes through one script, which takes the first and ignores the rest.

local Awaited = require "moonpost.ledger.awaited"
local Gathers = require "moonpost.ledger.gathers"
local Item = require "moonpost.message.item"
local Pool = require "moonpost.async.pool"
local Workflow = require "moonpost.message.workflow"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"

local TAKE_BYTES, PAGE = 4 * 1024 * 1024, 200

---@class moonpost.TakenWorkflow
---@field digest string
---@field ready boolean It is to run. Otherwise its wait is to be opened.
---@field record string

---@class moonpost.Workflows
---@field gathers moonpost.Gathers
---@field awaited moonpost.Awaited
---@field consumers table<string, true> Those whose messages have ever waited, as far as this process has heard.
---@field on_due table<string, fun(partition: integer, seconds: number)> By consumer: who in this process takes them.
---@field on_deadline table<string, fun(seconds: number)> By consumer: who in this process times their waits out.
---@field private app_name string
---@field ledger moonpost.Ledger
---@field private changes table<integer, moonpost.Batch>
local Workflows = {}
Workflows.__index = Workflows

---@param ledger moonpost.Ledger
---@param app_name string
---@return moonpost.Workflows
function Workflows.new(ledger, app_name)
  local self = setmetatable({ ledger = ledger, consumers = {}, on_due = {}, on_deadline = {} }, Workflows)
  self.awaited, self.gathers = Awaited.new(ledger), Gathers.new(ledger)
  self.app_name, self.changes = app_name, ledger:script_batches "waits_change"
  return self
end

---Takes up the list that a worker's heartbeat has brought.
---@param consumers string[]
function Workflows:hear(consumers)
  self.consumers = {}
  for _, consumer in ipairs(consumers) do
    self.consumers[consumer] = true
  end
end

---Before a wait begins. Workers look for due messages only under these consumers.
---@param consumer string
function Workflows:announce(consumer)
  if not self.consumers[consumer] then
    self.ledger:send { "SADD", self.ledger:prefix(0) .. "workflows", consumer }
    self.consumers[consumer] = true
  end
end

---@param consumer string
---@param digest string
---@param seconds number After which it is due.
function Workflows:expect(consumer, digest, seconds)
  if self.on_due[consumer] then
    self.on_due[consumer](self.ledger:partition(digest), seconds)
  end
end

---@private
---@param action string See redis/waits_change.lua.
---@param consumer string
---@param digest string
---@param token string
---@param value? string|integer
---@return any reply Nil if it did nothing.
function Workflows:change(action, consumer, digest, token, value)
  local entry, bytes = { action, consumer, digest, token, value or "" }, type(value) == "string" and #value or nil
  local reply = self.changes[self.ledger:partition(digest)]:call(entry, bytes)
  return reply ~= 0 and reply or nil
end

---@param consumer string
---@param digest string
---@param token string
---@return moonpost.Workflow? workflow Without its body. Nil if that wait has ended.
function Workflows:waiting(consumer, digest, token)
  return Workflow.read(self:change("read", consumer, digest, token) or "")
end

---@param consumer string
---@param digest string
---@param token string
---@param answer string
---@return boolean first False if that wait had ended.
function Workflows:answer(consumer, digest, token, answer)
  local first = self:change("answer", consumer, digest, token, answer) ~= nil
  if first then
    self:expect(consumer, digest, 0)
  end
  return first
end

---Asks for a new wait's events, or sends its items. It can be repeated.
---@param consumer string
---@param digest string
---@param journal moonpost.JournalEntry[]
---@param on_items fun(): boolean Called when there are items in the outbox. False leaves the rest to another worker.
function Workflows:open(consumer, digest, journal, on_items)
  local wait = journal[#journal]
  local more = wait.kind == "gather"
  while more do
    more = self.gathers:send(consumer, digest, wait.token)
    if not on_items() and more then
      return
    end
  end
  local early = wait.kind == "wait" and self.awaited:ask("join", consumer, digest, journal)
  if early then
    self:answer(consumer, digest, wait.token, early)
    return
  end
  local events = wait.events and table.concat(wait.events, " ")
  local left = self:change(events and "listen" or "time", consumer, digest, wait.token, events)
  if wait.kind == "gather" then
    self:expect(consumer, digest, left and (left - 1) / 1000 or 0)
  elseif not left then
    self.awaited:forget(consumer, wait.key, digest, wait.token)
  elseif self.on_deadline[consumer] then
    self.on_deadline[consumer]((left - 1) / 1000)
  end
end

---Keeps an event, and answers the waits for it. Each waiter is forgotten last, so a repeat finishes what was cut short.
---@param consumer string
---@param key string
---@param event moonpost.StoredEvent
---@param identity string The event's digest.
---@param keep number
---@return boolean kept False if its key has too many events.
function Workflows:offer(consumer, key, event, identity, keep)
  return self.awaited:add(consumer, key, event, identity, keep, function(digest, token, answer)
    self:answer(consumer, digest, token, answer)
    self.awaited:forget(consumer, key, digest, token)
  end)
end

---@param consumer string
---@param partition integer
---@return integer now Redis's time, in Unix milliseconds.
---@return number? seconds Until the first deadline of a wait for an event.
function Workflows:first_deadline(consumer, partition)
  local reply = self.ledger:call("waits_deadlines", partition, consumer, 0, 1)
  return reply[1], reply[2] >= 0 and reply[2] / 1000 or nil
end

---Ends the waits for an event whose deadline was at or before a time. An event that is kept by then still wins.
---@param consumer string
---@param partition integer
---@param time integer
function Workflows:time_out(consumer, partition, time)
  local function time_out(waiter)
    local workflow = self:waiting(consumer, waiter.digest, waiter.token)
    local event = workflow and self.awaited:ask("leave", consumer, waiter.digest, workflow.journal)
    self:answer(consumer, waiter.digest, waiter.token, event or Workflow.answer "elapsed")
  end
  repeat
    local reply, waiters = self.ledger:call("waits_deadlines", partition, consumer, time, PAGE), {}
    for at = 3, #reply, 2 do
      waiters[#waiters + 1] = { digest = reply[at], token = reply[at + 1] }
    end
    Pool.each(self.ledger.loop, waiters, time_out)
  until #waiters < PAGE
end

---A request to join that was long on its way can arrive after its wait has ended. If no event then comes for it, only
---this removes it.
---@param consumer string
function Workflows:sweep(consumer)
  for partition = 0, self.ledger.partitions - 1 do
    self.awaited:sweep(consumer, partition, function(waiter)
      return self:change("probe", consumer, waiter.digest, waiter.token)
    end)
  end
end

---Takes the outcome of a gather's item.
---@param header any Nothing is done unless it marks an item of this app's.
---@param outcome string
function Workflows:report(header, outcome)
  local mark = Item.read_mark(header, self.app_name)
  if mark and self.gathers:report(mark, outcome) then
    self:expect(mark.consumer, mark.digest, 0)
  end
end

---An operator's end of a wait.
---@param consumer string
---@param digest string
---@param wait moonpost.JournalEntry
---@param kind "woken"|"cancelled"|"undone"|"dropped" The last deletes the message at once, and takes no worker.
---@param deadline? number It raises if Redis stays away until then.
---@return boolean ended False if that wait had ended.
function Workflows:interrupt(consumer, digest, wait, kind, deadline)
  local ledger, answer = self.ledger, kind ~= "dropped" and Workflow.answer(kind --[[@as any]])
  local entry = { answer and "answer" or "drop", consumer, digest, wait.token, answer or "" }
  local command = ledger:command("waits_change", ledger:partition(digest), table.unpack(entry))
  local ended = errors.check(ledger:send(command, deadline))[1] == 1
  self:expect(consumer, digest, 0)
  if wait.kind == "wait" then
    self.awaited:forget(consumer, wait.key, digest, wait.token)
  end
  return ended
end

---Stops running a message from its record, once the notice of its failure is safe.
---@param delivery moonpost.Delivery
function Workflows:let_go(delivery)
  self:change("fail", delivery.consumer, delivery.digest, "", delivery.round or 0)
end

---@param consumer string
---@param partition integer
---@param most integer
---@param lease number After which they are taken again, unless they have moved on.
---@return moonpost.TakenWorkflow[] taken
---@return number? next_due
---@return boolean past_deadline A wait for an event has reached its deadline.
function Workflows:take(consumer, partition, most, lease)
  local reply = self.ledger:call("waits_take", partition, consumer, most, TAKE_BYTES, duration.milliseconds(lease))
  local taken = {}
  for at = 3, #reply, 3 do
    taken[#taken + 1] = { digest = reply[at], ready = reply[at + 1] == 1, record = reply[at + 2] }
  end
  return taken, reply[1] >= 0 and reply[1] / 1000 or nil, reply[2] == 0
end

return Workflows
