-- Looks at the keys' lines in Redis. At rest, the only ones left are those that a failure or an endless wait holds.

local Failures = require "moonpost.ledger.failures"
local History = require "moonpost.simulation.history"
local Keys = require "moonpost.roles.consumer.keys"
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

---@param run moonpost.simulation.Run
---@return table<string, string> consumers By queue, those that have reached `max_parked`, and so leave the rest there.
function lines.full(run)
  local counts, bytes, full = {}, {}, {}
  for _, place in ipairs(places(run)) do
    for _, record in ipairs(run.redis:call("HVALS", place.base .. "records")) do
      counts[place.owner], bytes[place.owner] = (counts[place.owner] or 0) + 1, (bytes[place.owner] or 0) + #record
    end
  end
  for _, member in ipairs(run.fleet.members) do
    for name, count in pairs(counts) do
      local spec = member.worker.app and member.worker.app.consumers[name]
      if spec and spec.keyed and Keys.is_full(spec.max_parked, count, bytes[name], true) then
        full[spec.queue] = name
      end
    end
  end
  return full
end

---Notes in the history which messages wait behind a failure.
---@param run moonpost.simulation.Run
function lines.mark_parked(run)
  local full = lines.full(run)
  for _, queue in ipairs(text.keys(full)) do
    for _, message in ipairs(run.broker.queues[queue]:messages()) do
      local story = run.history:story(full[queue], message.routing_key, History.id_of(message) or message.body)
      story.parked, story.body = true, story.body or message.body
    end
  end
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
