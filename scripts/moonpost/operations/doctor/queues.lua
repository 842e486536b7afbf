-- Checks that no message is stranded in a queue: one that the app used to have, or one whose consumer gets nothing.

local leftovers = require "moonpost.worker.topology.leftovers"

local queues = {}

---@param former moonpost.FormerQueue
---@return string
local function advice(former)
  if former.foreign then
    return "have its owner consume it, or delete it"
  elseif former.moved_to then
    return "delete it and its wait queues once they are empty and the longest `retry` has passed"
  end
  return "put back what read it; or, if its messages are not wanted, delete it and its wait queues"
end

---@param topology moonpost.Topology
---@param items moonpost.InventoryItems
---@param reports moonpost.WorkerReport[]
---@param findings moonpost.Findings
function queues.examine(topology, items, reports, findings)
  for _, former in ipairs(leftovers.former_queues(topology, items, reports)) do
    local message = "the app no longer has queue %s, which holds %d messages: %s"
    local level = former.moved_to and former.messages == 0 and "note" or "warn"
    findings:add(
      level,
      "queues",
      message:format(former.queue, former.messages, leftovers.state(former)),
      advice(former)
    )
  end
  for _, report in ipairs(reports) do
    for _, queue in ipairs(report.starved or {}) do
      local message = ("worker %s gets nothing from queue %s, although it is not empty"):format(report.id, queue)
      findings:add("fail", "queues", message, "it keeps subscribing again; look at that queue in the broker's log")
    end
  end
end

return queues
