-- Shares out the descriptors that HTTP calls may hold, so that no consumer uses up those that the others, and the
-- worker's own connections, need. A consumer may hold as many calls as are still free, which is half if it is alone.

local Condition = require "moonpost.async.condition"

-- A call has two descriptors while it looks up a name or races IPv4 against IPv6. So one consumer's calls take at
-- most two thirds of the limit even then, and libcurl's idle connections take an eighth.
local SHARE, RESERVED = 0.7, 48

---@class moonpost.Descriptors
---@field private free number
---@field private holders table<any, moonpost.DescriptorHolder>
---@field private order moonpost.DescriptorHolder[]
local Descriptors = {}
Descriptors.__index = Descriptors

---@alias moonpost.DescriptorHolder { held: integer, waiting: integer, room: moonpost.Condition, pool: table }

local Holder = {
  __close = function(self)
    local pool, fewest = self.pool, nil
    self.held, pool.free = self.held - 1, pool.free + 1
    for _, holder in ipairs(pool.order) do
      fewest = holder.waiting > 0 and holder.held < (fewest and fewest.held or pool.free) and holder or fewest
    end
    if fewest then
      fewest.room:notify()
    end
  end,
}

local Wait = {
  __close = function(self)
    self.holder.waiting = self.holder.waiting - 1
    local attempt = self.scope.attempt
    if attempt then
      attempt.stalled = true -- Should it time out, the time that it waited here is not its fault.
    end
  end,
}

---@param worker moonpost.Worker
---@return moonpost.Descriptors
function Descriptors.open(worker)
  local system = worker.host.system
  local free = system and math.max(2, system.descriptors() * SHARE // 1 - RESERVED) or math.huge
  return setmetatable({ free = free, holders = {}, order = {} }, Descriptors)
end

---Waits for room for one call.
---@param scope moonpost.Scope
---@return table room For a `<close>` variable.
function Descriptors:take(scope)
  local name = scope.attempt and scope.attempt.consumer.spec.name or ""
  local holder = self.holders[name]
  if not holder then
    holder = setmetatable({ held = 0, waiting = 0, room = Condition.new(), pool = self }, Holder)
    self.order[#self.order + 1] = holder
    self.holders[name] = holder
  end
  if holder.held >= self.free then
    local _ <close> = setmetatable({ holder = holder, scope = scope }, Wait)
    holder.waiting = holder.waiting + 1
    repeat
      holder.room:wait(1) -- The one that was told of room may have been stopped before it took it.
    until holder.held < self.free
  end
  holder.held, self.free = holder.held + 1, self.free - 1
  return holder
end

function Descriptors.close() end

return Descriptors
