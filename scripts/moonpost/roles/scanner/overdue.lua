-- Notices what the broker has dropped: retries and replays that never came back, as after a purge of a wait queue.
--
--   find     reads the ledger's claims slowly, for those that were due a while ago. Messages pay nothing for this.
--   look     asks the broker and the workers, twice, whether the consumer has really had all that there was
--   report   marks each as lost, once. A `replaying` record turns `failed` again.
--   free     much later, and on the same evidence, deletes a lost message's attempts and steps
--
-- A message that is freed and does come back would run its steps again, so any doubt leaves everything as it is.

local errors = require "moonpost.errors"
local queues = require "moonpost.message.queues"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

-- Each worker reports anew between the two looks.
local BETWEEN_LOOKS_SECONDS, LEAST_KEEP_SECONDS, NOT_FOUND = 2.5, 3600, 404

---@class moonpost.OverdueNeeds
---@field loop moonpost.Loop
---@field events moonpost.Events
---@field store moonpost.OverdueStore
---@field control moonpost.Control
---@field inventory moonpost.Inventory
---@field lines moonpost.Lines
---@field depth fun(queue: string, consumed: boolean?): moonpost.Depth?, moonpost.Error?
---@field deadline fun(): number
---@field interval number Seconds between searches, and also how late a message may be.

---@class moonpost.Overdue: moonpost.Part, moonpost.OverdueNeeds
---@field package app moonpost.AppSpec
---@field package drained_at table<string, number> When a consumer was seen drained while other retries still waited.
---@field package stopped? boolean
local Overdue = {}
Overdue.__index = Overdue

-- Look ---------------------------------------------------------------------------------------------------------------

---@package
---@param queue string
---@param readers? integer How many consume it, if that is known. One more may be a frozen worker that holds deliveries.
---@return boolean empty A queue that does not exist is empty, unless it should have readers.
function Overdue:is_empty(queue, readers)
  local depth, err = self.depth(queue, (readers or 0) > 0)
  if not depth then
    -- A quorum queue that is electing its leader is also not found, but in other words.
    return (readers or 0) == 0 and err ~= nil and err.reply_code == NOT_FOUND and err.message:find "no queue '" ~= nil
  end
  return not depth.doubtful and depth.messages == 0 and depth.consumers == (readers or depth.consumers)
end

---@package
---@param name string
---@return table<string, true> work Its queue, and any that it used to have.
---@return table<string, true> waits
function Overdue:queues_of(name)
  local spec, work, waits = self.app.consumers[name], {}, {}
  local items = self.inventory:read(self.deadline()) or errors.raise("unavailable", "Redis is away")
  for _, item in pairs(items) do
    work[item.queue] = item.kind == "queue" and item.consumer == name or work[item.queue]
  end
  if spec or not next(work) then
    work[spec and spec.queue or queues.name(self.app.name, name)] = true
  end
  for _, item in pairs(items) do
    waits[item.queue] = item.kind == "wait" and work[item.target] or waits[item.queue]
  end
  for _, seconds in ipairs(spec and spec.retry or {}) do
    waits[queues.wait(spec.queue, seconds)] = seconds > 0 or nil
  end
  return work, waits
end

---@package
---@param name string
---@return integer? readers How many workers run a consumer, if none of them holds anything or is paused.
function Overdue:idle_readers(name)
  local readers = 0
  for _, report in ipairs(self.control:workers(self.deadline())) do
    local own = report.consumers[name]
    -- A worker of 0.1.0 does not say what it holds.
    if
      not (report.links.consume.up and report.links.publish.up) or (own and (own.held ~= 0 or own.waiting == "paused"))
    then
      return nil
    end
    readers = readers + (own and 1 or 0)
  end
  return readers
end

---@package
---@param owner string A consumer; or "@publish" or "@check", for replays of sends.
---@return "empty"|"drained"|nil evidence "drained" if other retries wait. Nil if anything could still be on its way.
function Overdue:look(owner)
  local app, readers, counts = self.app, self:idle_readers(owner), self.control:counts(self.deadline())
  local outbox_moves = counts.now - (counts.outbox_due or math.huge) < self.interval
  local lines_empty = self.lines:count(owner:find "^@" and self.lines.SENDS or owner, self.deadline()) == 0
  if not (readers and outbox_moves and lines_empty and self:is_empty(queues.name(app.name, "failed"))) then
    return nil
  elseif owner == "@publish" then
    return "empty"
  elseif owner == "@check" then
    local empty = self:is_empty(queues.name(app.name, "checks")) and self:is_empty(queues.name(app.name, "resend"))
    return empty and "empty" or nil
  end
  local spec, work, waits = app.consumers[owner], self:queues_of(owner)
  -- A consumer is in this app and runs, or is gone from every worker.
  if (spec ~= nil) ~= (readers > 0) or (spec and self.control:paused(self.deadline())[owner]) then
    return nil
  end
  for _, queue in ipairs(text.keys(work)) do
    if not self:is_empty(queue, spec and queue == spec.queue and (spec.ordered and 1 or readers) or 0) then
      return nil
    end
  end
  local empty = ((counts.consumers[owner] or {}).parked or 0) == 0
  for _, queue in ipairs(text.keys(waits)) do
    empty = empty and self:is_empty(queue)
  end
  return empty and "empty" or "drained"
end

-- Report and free ----------------------------------------------------------------------------------------------------

---A copy may have entered its wait queue late, as after a broker's alarm. But nothing was held when the consumer was
---last seen drained, so whatever was due by then has come out within the longest wait.
---@package
---@param owner string
---@param now number
---@return number? overdue What was expected before this is lost, although other retries wait.
function Overdue:overdue_beside_others(owner, now)
  local spec, earlier, longest = self.app.consumers[owner], self.drained_at[owner], 0
  for _, seconds in ipairs(spec and spec.retry or {}) do
    longest = math.max(longest, seconds)
  end
  local waited = earlier and now - earlier > longest + self.interval
  self.drained_at[owner] = not waited and earlier or now
  -- Under an `id` function a replay may be among those that wait, by another identity than its record's.
  return waited and spec and not spec.id and earlier - self.interval or nil
end

---@package
---@param owner string
---@param now number By Redis's clock.
function Overdue:review(owner, now)
  local app, spec = self.app, self.app.consumers[owner]
  local keep = math.max(LEAST_KEEP_SECONDS, app.keep_recovered, spec and spec.dedupe or 0)
  local limits = { overdue = now - self.interval - (owner == "@check" and app.checked or 0), free = now - keep }
  local digests = self.store:find(owner, limits)
  local first = digests[1] and self:look(owner)
  if not first then
    return
  end
  task.wait({}, BETWEEN_LOOKS_SECONDS)
  local second = not self.stopped and self:look(owner)
  if second and (first ~= "empty" or second ~= "empty") then
    limits = { overdue = self:overdue_beside_others(owner, now) or 0, free = 0 }
  end
  self.store:judge(owner, limits, second and digests or {}, function(loss)
    self.events:emit("lost", loss)
  end)
end

---@package
function Overdue:search()
  local counts, owners = self.control:counts(self.deadline()), {}
  -- The totals also name the consumers that the app no longer has.
  for _, names in ipairs { self.app.consumers, counts.consumers, { ["@publish"] = true, ["@check"] = true } } do
    for name in pairs(names) do
      owners[name] = true
    end
  end
  for _, owner in ipairs(text.keys(owners)) do
    if not self.stopped then
      self:review(owner, counts.now)
    end
  end
end

-- The part -----------------------------------------------------------------------------------------------------------

---@param needs moonpost.OverdueNeeds Becomes the part.
---@return moonpost.Overdue
function Overdue.start(needs)
  local self = setmetatable(needs, Overdue) --[[@as moonpost.Overdue]]
  self.drained_at = {}
  self.loop:spawn(function()
    while not self.stopped do
      task.wait({}, self.interval, true)
      local ok, err = pcall(self.search, self)
      if not (ok or errors.is(err)) then
        error(err, 0) -- A server that is away only puts the search off.
      end
    end
  end)
  return self
end

---@param app moonpost.AppSpec
function Overdue:apply(app)
  self.app = app
end

function Overdue:stop()
  self.stopped = true
end

return Overdue
