-- What the overview and the health say of workflows. It reads only counters, however many messages wait.

local json = require("moonpost.native").json
local listing = require "moonpost.ledger.wait_listing"
local text = require "moonpost.text"

local OVERDUE_SECONDS = 60

---@class moonpost.AwaitedEvents
---@field events string[] Any of these ends the wait.
---@field count integer
---@field missing? string[] Those of them that the consumer's `awaits` no longer has.

---@class moonpost.WorkflowStatus
---@field consumer string
---@field removed? boolean The app no longer has it.
---@field waiting integer Messages that sleep, wait for an event or gather.
---@field woken integer Those that go on from a wait: due, running, or waiting for a retry.
---@field awaited moonpost.AwaitedEvents[]
---@field overdue number Seconds for which the first that is due has not been taken.
---@field overdue_timeout number The same for the timeout of a wait for an event.
---@field undone integer Since the app began, as is the next.
---@field cancelled integer

local workflows = {}

---@param spec? moonpost.ConsumerSpec
---@param counts table<string, integer>
---@return moonpost.AwaitedEvents[]
local function awaited_of(spec, counts)
  local awaited = json.array {}
  for index, names in ipairs(text.keys(counts)) do
    local events, missing = text.words(names), {}
    for _, event in ipairs(events) do
      missing[#missing + 1] = spec and not (spec.awaits or {})[event] and event or nil
    end
    awaited[index] = { events = events, count = counts[names], missing = missing[1] and missing }
  end
  return awaited
end

---Raises if Redis stays away.
---@param worker moonpost.Worker
---@param totals table<string, table<string, integer>>
---@param deadline number
---@return moonpost.WorkflowStatus[] statuses Of the consumers that have had workflows; of removed ones while they have any.
function workflows.read(worker, totals, deadline)
  local statuses = json.array {}
  for _, name in ipairs(text.keys(totals)) do
    local own, spec = totals[name], worker.app.consumers[name]
    local counts = (own.waiting or own.undone) and listing.count(worker.ledger, name, deadline)
    if counts and (spec or counts.open > 0) then
      statuses[#statuses + 1] = {
        consumer = name,
        removed = not spec or nil,
        waiting = own.waiting or 0,
        woken = math.max(0, counts.open - (own.waiting or 0)),
        awaited = awaited_of(spec, counts.events),
        overdue = counts.late,
        overdue_timeout = counts.late_timeout,
        undone = own.undone or 0,
        cancelled = own.cancelled or 0,
      }
    end
  end
  return statuses
end

---@param add moonpost.AddTrouble
---@param own moonpost.WorkflowStatus
---@param held table<string, any> Why each consumer is held back, if it is.
local function consumer_troubles(add, own, held)
  local name, stranded = own.consumer, false
  for _, awaited in ipairs(own.awaited) do
    local event = awaited.missing and awaited.missing[1]
    if event then
      local message = "%d messages of consumer %s wait for event %s, which its `awaits` no longer has"
      local advice = ("put it back, or end those waits: `moonpost waiting list --event %s`"):format(event)
      local title = ("Messages of %s wait in vain"):format(name)
      add("warn", "workflows", title, message:format(awaited.count, name, event), advice)
    end
    stranded = stranded or event ~= nil
  end
  if own.overdue > OVERDUE_SECONDS and not held[name] then
    local message = ("a message of consumer %s has been due to go on for over a minute"):format(name)
    local advice = "check that a worker runs it; if so, raise its concurrency or add workers"
    add("warn", "workflows", ("Wakes of %s are overdue"):format(name), message, advice)
  end
  if own.overdue_timeout > OVERDUE_SECONDS and not stranded then
    local message = ("a wait of consumer %s is over a minute past its timeout"):format(name)
    local advice = ("a timeout fires only once %s.events has read its queue, so see what holds that up"):format(name)
    add("warn", "workflows", ("Timeouts of %s are overdue"):format(name), message, advice)
  end
end

---@param add moonpost.AddTrouble
---@param seen moonpost.Overview
function workflows.troubles(add, seen)
  local held = {}
  for _, consumer in ipairs(seen.consumers) do
    held[consumer.name] = consumer.waiting
  end
  for _, own in ipairs(seen.workflows or {}) do
    local name = own.consumer
    if own.removed then
      local message = ("the app no longer has consumer %s, for which %d messages wait"):format(
        name,
        own.waiting + own.woken
      )
      local advice = ("put it back, or run `moonpost waiting cancel --all --consumer %s`"):format(name)
      add("warn", "workflows", ("The old consumer %s has messages waiting"):format(name), message, advice)
    else
      consumer_troubles(add, own, held)
    end
  end
end

return workflows
