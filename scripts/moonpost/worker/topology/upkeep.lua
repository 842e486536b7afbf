-- A worker's review of the broker, at intervals. It puts back what an operator has removed, keeps queues from expiring,
-- cleans up after earlier versions of the app, and looks for consumers that get nothing.

local Cleanup = require "moonpost.worker.topology.cleanup"
local Inventory = require "moonpost.ledger.inventory"
local Mover = require "moonpost.worker.topology.mover"
local Starvation = require "moonpost.worker.topology.starvation"
local Topology = require "moonpost.worker.topology"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local leftovers = require "moonpost.worker.topology.leftovers"
local plan = require "moonpost.worker.topology.plan"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local REVIEW_SECONDS, SHORTEST_REVIEW_SECONDS, REDIS_SECONDS = 10, 0.1, 2
-- A worker that has lost Redis tries again within 3 s.
local GRACE_SECONDS = 5

---@class moonpost.UpkeepNeeds
---@field loop moonpost.Loop
---@field log moonpost.Log
---@field amqp moonpost.Amqp
---@field publisher moonpost.Publisher
---@field topology moonpost.Topology
---@field inventory moonpost.Inventory
---@field control moonpost.Control
---@field announce fun(deadline: number) Puts this worker's report in Redis now.
---@field consumes boolean The worker has the consumer role.
---@field interval? string MOONPOST_REVIEW_INTERVAL.

---@class moonpost.Upkeep: moonpost.Part
---@field private needs moonpost.UpkeepNeeds
---@field private topology moonpost.Topology
---@field seconds number Between reviews.
---@field private mover moonpost.Mover
---@field private cleanup moonpost.Cleanup
---@field private starvation moonpost.Starvation
---@field private own moonpost.InventoryItems The running app's.
---@field private ids string Of those, for the worker's report.
---@field private unrecorded moonpost.InventoryItems What this worker has declared, until the inventory has it.
---@field private waits moonpost.InventoryItems The wait queues that may exist. They are kept alive without Redis too.
---@field private warned table<string, true>
---@field private found? moonpost.InventoryItems Those of them that the last review found.
---@field private checked_streams? boolean
---@field private stream? moonpost.Error
---@field private stopped? boolean
local Upkeep = {}
Upkeep.__index = Upkeep

---@param setting? string
---@return number seconds
local function interval(setting)
  local seconds, reason = duration.parse(setting or duration.format(REVIEW_SECONDS))
  if not seconds or seconds < SHORTEST_REVIEW_SECONDS then
    errors.raise("invalid", "MOONPOST_REVIEW_INTERVAL: %s", reason or "it must be at least 100ms")
  end
  return seconds --[[@as number]]
end

---Raises if a consumer's queue is a stream.
---@param needs moonpost.UpkeepNeeds
---@return moonpost.Upkeep
function Upkeep.start(needs)
  local topology, mover = needs.topology, Mover.new(needs.loop, needs.amqp, needs.publisher)
  local self = setmetatable({ needs = needs, topology = topology, mover = mover }, Upkeep)
  self.seconds, self.unrecorded, self.waits, self.warned = interval(needs.interval), {}, {}, {}
  self.cleanup, self.starvation =
    Cleanup.new(needs, mover, GRACE_SECONDS), Starvation.new(needs.log, needs.amqp, topology)
  self:apply(topology.app)
  self:check_streams()
  if self.stream then
    error(self.stream, 0)
  end
  needs.loop:spawn(topology.maintain, topology)
  needs.loop:spawn(self.run, self)
  return self
end

---@private
function Upkeep:check_streams()
  if self.needs.consumes and self.needs.amqp.connection then
    self.stream = self.topology:refuse_streams(self.topology.app)
    self.checked_streams = self.needs.amqp.connection ~= nil
  end
end

---@param app moonpost.AppSpec
function Upkeep:apply(app)
  self.topology.app, self.own, self.stream = app, leftovers.items_of(app), nil
  self.ids = table.concat(text.keys(self.own), " ")
  self.checked_streams = self.checked_streams and self.needs.amqp.connection ~= nil
  for id, item in pairs(self.own) do
    self.unrecorded[id] = item
  end
  -- Moonpost 0.1 kept no inventory, so the app's delays say where its wait queues may be.
  for _, declaration in ipairs(plan.of(app, true)) do
    if declaration.item and declaration.item.kind == "wait" then
      self.waits[Inventory.id(declaration.item)] = declaration.item
    end
  end
end

---Reads the inventory, and adds what it lacks of this worker's.
---@private
---@param found moonpost.InventoryItems Wait queues that are known to exist.
---@return moonpost.InventoryItems? items Nil if Redis did not answer.
function Upkeep:record(found)
  local inventory, deadline = self.needs.inventory, self.needs.loop.now() + REDIS_SECONDS
  local items, missing, unrecorded = inventory:read(deadline), {}, self.unrecorded
  if not items then
    return nil
  end
  for _, source in ipairs { unrecorded, self.own, found } do
    for _, id in ipairs(text.keys(source)) do
      local item, stored = source[id], items[id]
      if not (stored and stored.consumer == item.consumer and stored.foreign == item.foreign) then
        items[id], missing[#missing + 1] = item, item
      end
    end
  end
  if inventory:add(missing, deadline) then
    for id in pairs(items) do
      unrecorded[id] = nil
    end
  end
  return items
end

---@private
---@param items? moonpost.InventoryItems
---@return moonpost.InventoryItems found The wait queues that exist.
function Upkeep:touch_wait_queues(items)
  local waits, found = self.waits, {}
  for id, item in pairs(items or {}) do
    waits[id] = item.kind == "wait" and item or waits[id]
  end
  for _, known in pairs(self.topology.waits) do
    waits[Inventory.id(known.item)] = known.item
  end
  for _, id in ipairs(text.keys(waits)) do
    local item = waits[id]
    local err = self.stopped or self.mover:touch(item.queue)
    if not err then
      found[id] = item
    elseif err ~= true and Topology.is_missing(err) then
      waits[id], self.topology.waits[item.queue] = nil, nil
      if items and items[id] then
        self.needs.inventory:remove(item, self.needs.loop.now() + REDIS_SECONDS)
      end
    end
  end
  return found
end

---The queue of a consumer that is paused, or whose breaker is open, has no subscriber.
---@private
function Upkeep:touch_work_queues()
  local topology = self.topology
  local consumers = topology.app.consumers
  for _, name in ipairs(text.keys(consumers)) do
    local queue = consumers[name].queue
    local depth, subscription = topology.depths[queue], topology.subscriptions[queue]
    local unused = depth and depth.consumers == 0 and not (self.stopped or self.stream)
    if unused and not consumers[name].sole_reader and not (subscription and subscription:taking()) then
      self.mover:touch(queue, depth.messages)
    elseif unused and subscription and consumers[name].sole_reader then
      -- A touch can take the first message for a moment, which a reader would then pass.
      subscription:visit(function()
        self.mover:touch_in_order(queue)
      end)
    end
  end
end

---@private
function Upkeep:warn_of_types()
  for _, queue in ipairs(text.keys(self.topology.untyped)) do
    if not self.warned[queue] then
      self.warned[queue] = true
      self.needs.log:warn("a queue is not of the type that app.lua states; see `moonpost doctor`", { queue = queue })
    end
  end
end

---@private
---@param first boolean The worker has only just declared its topology, and its consumers are still subscribing.
function Upkeep:review(first)
  self.topology:declare(first)
  self:warn_of_types()
  if not self.checked_streams then
    self:check_streams()
    if self.stream then
      self.needs.log:error(self.stream.message)
    end
  end
  local items = self:record(self.found or {})
  self.found = self:touch_wait_queues(items)
  if self.needs.consumes and not self.stopped then
    if not first then
      self:touch_work_queues()
    end
    self.cleanup:run(items)
  end
end

---@private
function Upkeep:run()
  local first, idle_seconds = true, self.seconds / 10
  while self.needs.amqp:connected() and not self.stopped do
    self:review(first)
    if not first then
      self.starvation:look(idle_seconds)
    end
    task.wait({}, self.seconds - (first and 0 or idle_seconds), true)
    first = false
  end
end

---After a reload: removes what it has dropped, unless another worker lists it. If a server is away, a review does it.
---@param old moonpost.AppSpec
function Upkeep:reloaded(old)
  local dropped, changed = leftovers.items_of(old), false
  for id in pairs(self.own) do
    changed, dropped[id] = changed or not dropped[id], nil
  end
  if changed or next(dropped) then
    self.topology:await_declaring()
    self.needs.announce(self.needs.loop.now() + REDIS_SECONDS)
    local items = self:record {}
    if self.needs.consumes then
      self.cleanup:run(items, dropped)
    end
    -- Until that beat, another worker may have taken a new binding for an old one.
    self.topology:declare()
  end
end

---@param report moonpost.WorkerReport
function Upkeep:add_to(report)
  local starved, refusal = self.starvation:queues(), self.stream or self.topology.err
  report.declares, report.starved = self.ids, starved[1] and json.array(starved) or nil
  report.refusal = refusal and refusal.code == "refused" and text.utf8(refusal.message) or nil
end

---@return boolean
---@return moonpost.Error?
function Upkeep:ready()
  return not self.stream, self.stream
end

function Upkeep:stop()
  self.stopped, self.cleanup.stopped = true, true
end

return Upkeep
