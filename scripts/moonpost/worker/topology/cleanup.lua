-- Cleans up after earlier versions of an app: removes the bindings that no live worker lists, empties a consumer's old
-- queue into its new one, and warns of a queue that nothing reads. It never deletes a queue.

local Inventory = require "moonpost.ledger.inventory"
local Topology = require "moonpost.worker.topology"
local leftovers = require "moonpost.worker.topology.leftovers"
local plan = require "moonpost.worker.topology.plan"
local text = require "moonpost.text"

local REDIS_SECONDS = 2

---@class moonpost.Cleanup
---@field stopped? boolean
---@field private loop moonpost.Loop
---@field private log moonpost.Log
---@field private topology moonpost.Topology
---@field private inventory moonpost.Inventory
---@field private control moonpost.Control
---@field private mover moonpost.Mover
---@field private grace number
---@field private unlisted_since table<string, number>
---@field private draining table<string, true>
---@field private warned table<string, true>
local Cleanup = {}
Cleanup.__index = Cleanup

---@param needs moonpost.UpkeepNeeds
---@param mover moonpost.Mover
---@param grace number How long an item must be unlisted before it goes, since a worker may only be restarting, or
---finding its way back to Redis.
---@return moonpost.Cleanup
function Cleanup.new(needs, mover, grace)
  local self = { loop = needs.loop, log = needs.log, topology = needs.topology, mover = mover, grace = grace }
  self.inventory, self.control = needs.inventory, needs.control
  self.unlisted_since, self.draining, self.warned = {}, {}, {}
  return setmetatable(self, Cleanup)
end

---@private
---@return number
function Cleanup:deadline()
  return self.loop.now() + REDIS_SECONDS
end

---@private
---@param items? moonpost.InventoryItems
---@return table<string, true>? ids Those in use; nil if that cannot be known now.
function Cleanup:listed(items)
  local answered, reports = pcall(self.control.workers, self.control, self:deadline())
  local ids, complete = leftovers.listed(self.topology.app, answered and reports or {}, items)
  return answered and complete and ids or nil
end

---@private
---@param item moonpost.InventoryItem
function Cleanup:unbind(item)
  local unbind = plan.binding("queue.unbind", item)
  if not self.topology:apply { unbind } then
    return
  end
  -- A worker that wants it may have started meanwhile.
  if (self:listed() or {})[Inventory.id(item)] then
    self.topology:apply { plan.binding("queue.bind", item) }
  else
    self.log:info(("removed the %s, which no live worker lists"):format(unbind.title))
    self.inventory:remove(item, self:deadline())
  end
end

---Retries come out of their wait queues early. The consumer sees that they are not due, and has them wait on.
---@private
---@param item moonpost.InventoryItem
---@param sources moonpost.InventoryItem[]
---@param target string
function Cleanup:drain(item, sources, target)
  local moved = 0
  for _, source in ipairs(sources) do
    repeat
      -- A later reload may have gone back to the old queue.
      local wanted = not self.stopped and leftovers.successor(item, self.topology.app) == target
      local depth = wanted and self.topology:depth(source.queue)
      local count = depth and depth.messages > 0 and self.mover:move(source.queue, target, depth.messages) or 0
      moved = moved + count
    until count == 0
  end
  self.draining[item.queue] = nil
  if moved > 0 then
    self.log:info(("moved %d messages from the old queue %s to %s"):format(moved, item.queue, target))
  end
end

---@private
---@param items moonpost.InventoryItems
---@param item moonpost.InventoryItem
function Cleanup:tend_queue(items, item)
  local name, target = item.queue, leftovers.successor(item, self.topology.app)
  local former, err = leftovers.describe(self.topology, items, item)
  local gone, sources = Topology.is_missing(err), leftovers.select(items, "wait", "target", name)
  if gone and not (target and sources[1]) then
    for _, kind in ipairs { "binding", "queue" } do
      for _, each in ipairs(leftovers.select(items, kind, "queue", name)) do
        self.inventory:remove(each, self:deadline())
      end
    end
    self.warned[name] = nil
    return self.log:info(("the old queue %s is gone"):format(name))
  elseif former and not self.warned[name] then
    self.warned[name] = true
    local message = ("the app no longer has queue %s: %s"):format(name, leftovers.state(former))
    self.log:warn(message, { messages = former.messages })
  end
  if target and not self.draining[name] then
    sources[#sources + 1] = former and not item.foreign and item or nil
    self.draining[name] = true
    self.loop:spawn(function()
      self:drain(item, sources, target)
    end)
  end
end

---@param items moonpost.InventoryItems? The inventory, or nil if Redis did not answer.
---@param dropped? moonpost.InventoryItems What a reload has just dropped, which needs no grace.
function Cleanup:run(items, dropped)
  local suspect = false
  local own = leftovers.items_of(self.topology.app)
  for id, item in pairs(items or {}) do
    suspect = suspect or (item.kind ~= "wait" and not own[id])
  end
  local listed, before, now = suspect and self:listed(items), self.unlisted_since, self.loop.now()
  self.unlisted_since = {}
  if not (items and listed) then
    return
  end
  local due = {}
  for id, item in pairs(items) do
    if item.kind ~= "wait" and not listed[id] then
      self.unlisted_since[id] = (dropped or {})[id] and -math.huge or before[id] or now
      due[id] = now - self.unlisted_since[id] >= self.grace and item or nil
    end
  end
  for _, id in ipairs(text.keys(due)) do
    local item = due[id]
    local queue_id = Inventory.id { kind = "queue", queue = item.queue }
    local moved = due[queue_id] and leftovers.successor(due[queue_id], self.topology.app)
    -- A removed consumer's queue stays bound, so that it misses nothing if the consumer comes back.
    if item.kind == "binding" and (listed[queue_id] or moved) then
      self:unbind(item)
    end
  end
  for _, id in ipairs(text.keys(due)) do
    if due[id].kind == "queue" then
      self:tend_queue(items, due[id])
    end
  end
end

return Cleanup
