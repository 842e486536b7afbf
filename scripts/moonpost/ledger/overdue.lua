-- What the ledger expects back and has not seen: retries, parked copies, replays, and claims whose lease has lapsed.

local task = require "moonpost.async.task"

local PAUSE_SECONDS, MOST_FOUND, AT_ONCE = 0.02, 20000, 200

---Unix seconds, by Redis's clock.
---@class moonpost.OverdueLimits
---@field overdue number What was expected before this is lost.
---@field free number What was found lost before this is freed.

---@class moonpost.Loss
---@field verdict "lost"|"replay"|"freed" See redis/overdue.lua.
---@field owner string
---@field id? string Unknown unless an attempt has failed under 0.2.0 or later.
---@field error? string

---@class moonpost.OverdueStore
---@field private ledger moonpost.Ledger
local OverdueStore = {}
OverdueStore.__index = OverdueStore

---@param ledger moonpost.Ledger
---@return moonpost.OverdueStore
function OverdueStore.new(ledger)
  return setmetatable({ ledger = ledger }, OverdueStore)
end

---@private
---@param mode string
---@param partition integer
---@param owner string
---@param limits moonpost.OverdueLimits
---@param ... string
---@return string[]
function OverdueStore:call(mode, partition, owner, limits, ...)
  local overdue, free = math.floor(limits.overdue * 1000), math.floor(limits.free * 1000)
  return self.ledger:call("overdue", partition, mode, owner, overdue, free, ...)
end

---Reads all of an owner's claims, in short stretches with pauses between them.
---@param owner string
---@param limits moonpost.OverdueLimits
---@return string[] digests A bounded number of them; the next search finds the rest.
function OverdueStore:find(owner, limits)
  local found = {}
  for partition = 0, self.ledger.partitions - 1 do
    local reply = { "0", "0" }
    while #found < MOST_FOUND and reply[1] .. reply[2] ~= "" do
      reply = self:call("find", partition, owner, limits, reply[1], reply[2])
      table.move(reply, 3, #reply, #found + 1, found)
      if reply[1] .. reply[2] ~= "" then
        task.wait({}, PAUSE_SECONDS)
      end
    end
  end
  return found
end

---Each message is looked at again, so one that has come back since `find` is left alone.
---@param owner string
---@param limits moonpost.OverdueLimits
---@param digests string[]
---@param tell fun(loss: moonpost.Loss)
function OverdueStore:judge(owner, limits, digests, tell)
  local first = 1
  while digests[first] do
    local partition, last = self.ledger:partition(digests[first]), first
    while last - first < AT_ONCE and digests[last + 1] and self.ledger:partition(digests[last + 1]) == partition do
      last = last + 1
    end
    local reply = self:call("judge", partition, owner, limits, table.unpack(digests, first, last))
    for at = 1, #reply, 3 do
      local id, reason = reply[at + 1], reply[at + 2]
      tell { verdict = reply[at], owner = owner, id = id ~= "" and id or nil, error = reason ~= "" and reason or nil }
    end
    first = last + 1
  end
end

return OverdueStore
