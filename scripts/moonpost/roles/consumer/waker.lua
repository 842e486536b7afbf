-- Brings one consumer's waiting messages back into its pipeline, on whichever worker has room.
--
--   commit of a wait ─▶ open ─▶ the answer ─▶ take ─▶ admit, claim, run from the top
--
-- For a delivery that was taken here, this stands in for the channel. Its ack need tell the ledger nothing: the commit
-- or the failure has already said when the message is due again, and if neither came it is taken again after a lease.

local Poller = require "moonpost.async.poller"
local Queue = require "moonpost.async.queue"
local Workflow = require "moonpost.message.workflow"
local native = require "moonpost.native"

local MOST = 100
-- Nobody reads events for a consumer without `awaits`. By this time, no worker of an earlier version of the app does.
local ABANDONED_MILLISECONDS = 3600000

---@class moonpost.Waker
---@field closed nil As for a channel that is open.
---@field package consumer moonpost.ConsumerRole
---@field package workflows moonpost.Workflows
---@field package pollers table<integer, moonpost.Poller> By partition.
---@field package in_hand table<string, integer> How many deliveries there are of each digest.
---@field count integer All of those.
---@field package hungry moonpost.Queue The partitions that have found no room.
---@field package is_hungry table<integer, true>
---@field package chores integer
---@field package on_due function
local Waker = {}
Waker.__index = Waker

---@package
---@param fn fun()
function Waker:chore(fn)
  self.chores = self.chores + 1
  self.consumer.needs.loop:spawn(function()
    fn()
    self.chores = self.chores - 1
  end)
end

---Asks for the events or sends the items of a wait that has begun. Does not wait.
---@package
---@param digest string
---@param journal moonpost.JournalEntry[]
function Waker:open(digest, journal)
  local consumer = self.consumer
  self:chore(function()
    self.workflows:open(consumer.spec.name, digest, journal, function()
      consumer.needs.events:emit("due", 0)
      return not consumer.intake.stopped
    end)
  end)
end

---After the commit of a wait.
---@param digest string
---@param wait moonpost.StagedWait
function Waker:begin(digest, wait)
  if wait.timed then
    self.workflows:expect(self.consumer.spec.name, digest, wait.seconds or 0)
  else
    self:open(digest, wait.journal)
  end
end

---@package
---@param list moonpost.TakenWorkflow[]
function Waker:deliver(list)
  local consumer, deliveries = self.consumer, {}
  local nesting, now = consumer.generation.app.limits.nesting, consumer.needs.loop.now()
  for _, taken in ipairs(list) do
    local digest, workflow = taken.digest, Workflow.read(taken.record)
    if workflow and not taken.ready then
      self:open(digest, workflow.journal)
    elseif workflow and workflow.line then
      consumer:review_lines()
      if consumer.keys then
        consumer.keys:wake(digest, workflow.line)
      end
    elseif not self.in_hand[digest] or consumer.claims:holds(digest) then
      local delivery = workflow and Workflow.delivery(workflow, nesting)
        or { id = native.hex(digest), routing_key = "", properties = "\0\0", body = taken.record }
      delivery.defect = not workflow and "its workflow's record is corrupt" or nil
      delivery.consumer, delivery.digest, delivery.since = consumer.spec.name, digest, now
      delivery.channel, delivery.tag, delivery.resumed, delivery.redelivered = self, digest, true, true
      self.in_hand[digest], deliveries[#deliveries + 1] = (self.in_hand[digest] or 0) + 1, delivery
    end
  end
  self.count = self.count + #deliveries
  if deliveries[1] then
    consumer:woken(deliveries)
  end
end

---@package
function Waker:feed()
  local partition = self.hungry:pop()
  if partition then
    self.is_hungry[partition] = nil
    self.pollers[partition]:expect(0)
  end
end

---@package
---@param partition integer
---@return number? next_due
function Waker:take(partition)
  local consumer = self.consumer
  local spec, workflows = consumer.spec, self.workflows
  -- The partitions are asked side by side, so each gets its part of the room.
  local most = 2 * spec.slots
  local room = math.min(most - self.count, math.ceil(most / consumer.needs.ledger.partitions), MOST)
  if not consumer.intake.taking then
    return nil
  elseif room <= 0 then
    if not self.is_hungry[partition] then
      self.is_hungry[partition] = true
      self.hungry:push(partition)
    end
    return nil
  end
  local taken, next_due, past_deadline = workflows:take(spec.name, partition, room, spec.lease)
  self:deliver(taken)
  self:feed()
  if past_deadline and not spec.awaits then
    workflows:time_out(spec.name, partition, workflows:first_deadline(spec.name, partition) - ABANDONED_MILLISECONDS)
  end
  return next_due
end

---@param digest string The delivery's tag.
function Waker:ack(digest)
  self.count, self.in_hand[digest] = self.count - 1, self.in_hand[digest] > 1 and self.in_hand[digest] - 1 or nil
  self:feed()
end

---@param consumer moonpost.ConsumerRole
---@return moonpost.Waker
function Waker.start(consumer)
  local needs = consumer.needs
  local self = setmetatable({ consumer = consumer, workflows = needs.workflows, pollers = {}, in_hand = {} }, Waker)
  self.count, self.chores, self.hungry, self.is_hungry = 0, 0, Queue.new(), {}
  for partition = 0, needs.ledger.partitions - 1 do
    self.pollers[partition] = Poller.start(needs.loop, function()
      return self:take(partition)
    end)
  end
  function self.on_due(partition, seconds)
    self.pollers[partition]:expect(seconds)
  end
  self.workflows.on_due[consumer.spec.name] = self.on_due
  return self
end

---@return boolean
function Waker:idle()
  return self.count == 0 and self.chores == 0
end

function Waker:close()
  local on_due, name = self.workflows.on_due, self.consumer.spec.name
  on_due[name] = on_due[name] ~= self.on_due and on_due[name] or nil
  for _, poller in pairs(self.pollers) do
    poller:stop()
  end
end

return Waker
