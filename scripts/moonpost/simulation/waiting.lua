-- Looks at the workflows in Redis. At rest, the only ones left have failed, or wait with no timeout.

local Claims = require "moonpost.ledger.claims"
local Workflow = require "moonpost.message.workflow"
local text = require "moonpost.text"

-- The ledger's due time for a wait that has no timeout is later than this, in Unix milliseconds.
local NEVER = 9e12

---@class moonpost.simulation.Waiter
---@field consumer string
---@field digest string
---@field wait moonpost.JournalEntry
---@field story moonpost.simulation.Story

local waiting = {}

---@param run moonpost.simulation.Run
---@return { consumer: string, key: string }[] places The records of each consumer in each partition.
local function places(run)
  local ledger, found = run.reader.ledger, {}
  local consumers = run.redis:call("SMEMBERS", ledger:prefix(0) .. "workflows")
  table.sort(consumers)
  for _, consumer in ipairs(consumers) do
    for partition = 0, ledger.partitions - 1 do
      found[#found + 1] = { consumer = consumer, key = ledger:prefix(partition) .. "waiting:" .. consumer }
    end
  end
  return found
end

---@param run moonpost.simulation.Run
---@return moonpost.simulation.Waiter[] waiters Those whose wait has no answer yet.
function waiting.list(run)
  local found = {}
  for _, place in ipairs(places(run)) do
    local digests = run.redis:call("HKEYS", place.key)
    table.sort(digests)
    for _, digest in ipairs(digests) do
      local state = Claims.inspect(run.reader.ledger, place.consumer, digest)
      if state and state.waiting then
        local delivery = Workflow.delivery(assert(state.workflow), run.app.limits.nesting)
        local story = run.history:story(place.consumer, delivery.routing_key, delivery.name or delivery.id)
        found[#found + 1] = { consumer = place.consumer, digest = digest, wait = state.wait, story = story }
      end
    end
  end
  return found
end

---@param run moonpost.simulation.Run
---@return string? reason
function waiting.unrest(run)
  for _, place in ipairs(places(run)) do
    for _, index in ipairs { ":due", ":deadlines" } do
      if run.redis:call("ZRANGEBYSCORE", place.key .. index, "-inf", NEVER, "LIMIT", 0, 1)[1] then
        return ("a message of %s still waits (if it is meant to, raise `within`)"):format(text.quote(place.consumer))
      end
    end
  end
end

---Ends a wait as an operator would, from one of the workers.
---@param worker moonpost.Worker
---@param waiter moonpost.simulation.Waiter
---@param kind "woken"|"cancelled"|"undone"
function waiting.interrupt(worker, waiter, kind)
  waiter.story.interrupted = true
  worker.loop:spawn(function()
    worker.workflows:interrupt(waiter.consumer, waiter.digest, waiter.wait, kind)
  end)
end

return waiting
