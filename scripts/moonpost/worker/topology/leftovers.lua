-- Works out what earlier versions of an app have left on the broker: all in the inventory that nobody lists any more.

local Inventory = require "moonpost.ledger.inventory"
local plan = require "moonpost.worker.topology.plan"
local text = require "moonpost.text"

---A queue that the app used to have.
---@class moonpost.FormerQueue
---@field queue string
---@field consumer? string
---@field moved_to? string The queue that its consumer has now. Absent if the consumer was removed.
---@field foreign? boolean Another program declared it, so its messages are not ours to move.
---@field messages integer In it and in its wait queues.

local leftovers = {}

---@param app moonpost.AppSpec
---@return moonpost.InventoryItems items Its queues and bindings.
function leftovers.items_of(app)
  local items = {}
  for _, declaration in ipairs(plan.of(app)) do
    if declaration.item then
      items[Inventory.id(declaration.item)] = declaration.item
    end
  end
  return items
end

---@param app moonpost.AppSpec
---@param reports moonpost.WorkerReport[]
---@param items? moonpost.InventoryItems With them, a queue that its consumer has left counts only where it is consumed:
---a sender that still runs the old app reads nothing from it.
---@return table<string, true> ids Of the items that this app or a live worker lists.
---@return boolean complete False beside a worker of Moonpost 0.1, which does not say what it needs.
function leftovers.listed(app, reports, items)
  local ids, complete = {}, true
  for id in pairs(leftovers.items_of(app)) do
    ids[id] = true
  end
  for _, report in ipairs(reports) do
    complete = complete and report.declares ~= nil
    for id in (report.declares or ""):gmatch "%x+" do
      local item = items and items[id]
      local left = item
        and item.kind == "queue"
        and leftovers.successor(item, app)
        and not report.consumers[item.consumer]
      ids[id] = ids[id] or not left or nil
    end
  end
  return ids, complete
end

---@param items moonpost.InventoryItems
---@param kind string
---@param field string
---@param value string
---@return moonpost.InventoryItem[] items Those of a kind whose field has the value.
function leftovers.select(items, kind, field, value)
  local found = {}
  for _, id in ipairs(text.keys(items)) do
    found[#found + 1] = items[id].kind == kind and items[id][field] == value and items[id] or nil
  end
  return found
end

---@param item moonpost.InventoryItem A queue that nobody lists.
---@param app moonpost.AppSpec
---@return string? queue
function leftovers.successor(item, app)
  local consumer = app.consumers[item.consumer]
  return consumer and consumer.queue
end

---@param topology moonpost.Topology
---@param items moonpost.InventoryItems
---@param item moonpost.InventoryItem A queue that nobody lists.
---@return moonpost.FormerQueue? former Nil if it is gone, or if someone consumes it.
---@return moonpost.Error?
function leftovers.describe(topology, items, item)
  local depth, err = topology:depth(item.queue)
  if not depth or depth.consumers > 0 then
    return nil, err
  end
  local messages = depth.messages
  for _, wait in ipairs(leftovers.select(items, "wait", "target", item.queue)) do
    messages = messages + (topology:depth(wait.queue) or { messages = 0 }).messages
  end
  local moved_to = leftovers.successor(item, topology.app)
  return {
    queue = item.queue,
    consumer = item.consumer,
    moved_to = moved_to,
    foreign = item.foreign,
    messages = messages,
  }
end

---For `status` and `doctor`.
---@param topology moonpost.Topology
---@param items moonpost.InventoryItems
---@param reports moonpost.WorkerReport[]
---@return moonpost.FormerQueue[]
function leftovers.former_queues(topology, items, reports)
  local listed, found = leftovers.listed(topology.app, reports, items), {}
  for id, item in pairs(items) do
    found[#found + 1] = item.kind == "queue" and not listed[id] and item or nil
  end
  table.sort(found, function(a, b)
    return a.queue < b.queue
  end)
  local former = {}
  for _, item in ipairs(found) do
    former[#former + 1] = leftovers.describe(topology, items, item)
  end
  return former
end

---@param former moonpost.FormerQueue
---@return string state What becomes of its messages.
function leftovers.state(former)
  if not former.moved_to then
    return former.consumer and ("consumer %s was removed, and nothing reads it"):format(former.consumer)
      or "no route has a check any more, and nothing reads it"
  elseif former.foreign then
    return ("consumer %s now has queue %s, and nothing reads this one"):format(former.consumer, former.moved_to)
  end
  return ("its messages are moved to queue %s"):format(former.moved_to)
end

return leftovers
