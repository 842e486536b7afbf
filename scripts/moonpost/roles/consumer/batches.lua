-- A consumer with `batch`: its handler gets a list of messages, each with its own identity, attempts and staged work.
--
-- If the handler fails, nobody knows which message is at fault. So the list is split, and each half is run again, until
-- that message is alone and is the only one to be charged. A split drops what was staged, and keeps the steps.

local Message = require "moonpost.roles.consumer.message"
local attempts = require "moonpost.roles.consumer.attempts"
local faults = require "moonpost.app.faults"

---@class moonpost.Batches
---@field package consumer moonpost.ConsumerRole
---@field package on_due? fun()
---@field package timer? moonpost.Timer
local Batches = {}
Batches.__index = Batches

---@param consumer moonpost.ConsumerRole
---@param on_due? fun() For `take`: called when a list has waited long enough.
---@return moonpost.Batches
function Batches.new(consumer, on_due)
  return setmetatable({ consumer = consumer, on_due = on_due }, Batches)
end

---@package
function Batches:expire()
  self.timer = nil
  self.on_due()
end

---@param ready moonpost.Queue
---@param batch { size: integer, wait: number }
---@return moonpost.Delivery[]? list If there is a whole one, or its first has waited long enough.
function Batches:take(ready, batch)
  local first, loop = ready:peek(), self.consumer.needs.loop
  local single = first and (first.alone or first.probe)
  local wait = first and first.since + batch.wait - loop.now() or 0
  if first and not single and ready.size < batch.size and wait > 0.0005 then
    self.timer = self.timer or loop:after(wait, self.expire, self)
    return nil
  end
  local list = {}
  for index = 1, math.min(ready.size, single and 1 or batch.size) do
    list[index] = ready:pop()
  end
  return list[1] and list
end

---Calls the handler once.
---@package
---@param list moonpost.Attempt[]
---@return moonpost.Attempt scope
---@return moonpost.Fault? fault
function Batches:call(list)
  local consumer = self.consumer
  local scope, events = attempts.begin(consumer, list[1].delivery, 1), consumer.needs.events
  scope.list, scope.traceparent = list, nil
  for _, attempt in ipairs(list) do
    attempt.batch = scope
    events:emit("started", attempt.delivery, attempt.number)
  end
  consumer.beyond_first = consumer.beyond_first + #list - 1
  local fault = faults.outcome(scope.generation:call(scope, consumer.spec.handler, Message.list(scope)))
  scope.ended, consumer.beyond_first = true, consumer.beyond_first - (#list - 1)
  for _, attempt in ipairs(list) do
    attempt.ended = true
  end
  for _, attempt in ipairs(list) do
    attempts.finish(attempt)
    scope.outage, scope.stalled = scope.outage or attempt.outage, scope.stalled or attempt.stalled
  end
  return scope, fault
end

---@alias moonpost.Settle fun(delivery: moonpost.Delivery, failure: moonpost.AttemptFailure?)

---Calls the handler once, and settles each message whose outcome that decides. May wait.
---@param deliveries moonpost.Delivery[]
---@param settle moonpost.Settle
---@return moonpost.Delivery[] again The others.
---@return boolean? explained One that is settled has caused the failure.
---@return moonpost.Fault? fault
function Batches:try(deliveries, settle)
  local consumer, list, again = self.consumer, {}, {}
  for _, delivery in ipairs(deliveries) do
    local attempt, failure = attempts.prepare(consumer, delivery)
    list[#list + 1] = attempt
    if not attempt then
      settle(delivery, failure)
    end
  end
  if not list[1] then
    return again
  end

  local scope, fault = self:call(list)
  local shared = fault and (not list[2] or attempts.excused(scope, fault))
  local explained, failures, last_fault = false, {}, nil
  for _, attempt in ipairs(list) do
    local own = attempt.verdict or ((shared or (attempt.steps and attempt.steps.doubt)) and fault) or nil
    explained = explained or (fault ~= nil and attempt.verdict ~= nil and attempt.verdict.value == fault.value)
    if fault and not own then
      again[#again + 1] = attempt.delivery
    else
      failures[attempt] = attempts.judge(attempt, own) or false
      last_fault = own == fault and own or last_fault
    end
  end
  -- For the breaker a list is one attempt, which has failed only if the handler itself was charged for that.
  if not fault or last_fault then
    attempts.feed_breaker(list[1], last_fault, last_fault and failures[list[1]] or nil)
  end
  for _, attempt in ipairs(list) do
    if failures[attempt] ~= nil then
      settle(attempt.delivery, failures[attempt] or nil)
    end
  end
  return again, explained, fault
end

---Goes on with what `try` has left. May wait.
---@param again moonpost.Delivery[]
---@param explained? boolean
---@param settle moonpost.Settle
function Batches:split(again, explained, settle)
  if again[1] then
    local half = explained and #again or #again // 2
    self:run(table.move(again, 1, half, 1, {}), settle)
    self:run(table.move(again, half + 1, #again, 1, {}), settle)
  end
end

---May wait.
---@param deliveries moonpost.Delivery[]
---@param settle moonpost.Settle Called once for each.
function Batches:run(deliveries, settle)
  local again, explained = self:try(deliveries, settle)
  self:split(again, explained, settle)
end

return Batches
