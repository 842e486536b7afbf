-- Looks at the keys' lines in Redis. At rest, the only ones left are those that a failure or an endless wait holds.

local Failures = require "moonpost.ledger.failures"
local Parked = require "moonpost.message.parked"
local text = require "moonpost.text"
local waiting = require "moonpost.simulation.waiting"

local lines = {}

---@param run moonpost.simulation.Run
---@return { owner: string, base: string }[] places Each owner's part of each partition.
local function places(run)
  local ledger, found = run.reader.ledger, {}
  local owners = run.redis:call("SMEMBERS", ledger:prefix(0) .. "lines")
  table.sort(owners)
  for _, owner in ipairs(owners) do
    for partition = 0, ledger.partitions - 1 do
      found[#found + 1] = { owner = owner, base = ("%slines:%s:"):format(ledger:prefix(partition), owner) }
    end
  end
  return found
end

---@param run moonpost.simulation.Run
---@param owner string
---@param token string?
---@return boolean
local function has_failed(run, owner, token)
  local record = token and run.reader.failures:get(Failures.ref(owner, token:sub(1, 14)))
  return record and record.status == "failed" or false
end

---@param run moonpost.simulation.Run
---@return string? reason
function lines.unrest(run)
  local waits = {}
  for _, waiter in ipairs(waiting.list(run)) do
    waits[waiter.consumer .. " " .. (waiter.story.key or "")] = true
  end
  for _, place in ipairs(places(run)) do
    local tokens = run.redis:call("HKEYS", place.base .. "records")
    table.sort(tokens)
    for _, token in ipairs(tokens) do
      local key = token:sub(15)
      local holder = run.redis:call("HGET", place.base .. "held", key)
      if not (waits[place.owner .. " " .. key] or has_failed(run, place.owner, holder)) then
        return ("the line of key %s of %s still has messages"):format(text.quote(key), place.owner)
      end
    end
  end
end

---Notes in the history which messages wait behind a failure.
---@param run moonpost.simulation.Run
function lines.mark_parked(run)
  for _, place in ipairs(places(run)) do
    local tokens = run.redis:call("HKEYS", place.base .. "records")
    table.sort(tokens)
    for _, token in ipairs(tokens) do
      local delivery = Parked.read(run.redis:call("HGET", place.base .. "records", token), run.app.limits.nesting)
      local story = run.history:story(place.owner, delivery.routing_key, delivery.name or delivery.id)
      story.parked, story.body = true, story.body or delivery.body
    end
  end
end

return lines
