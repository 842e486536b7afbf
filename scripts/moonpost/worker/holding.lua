-- Counts the bytes of the deliveries that a process has in hand. The memory limit is for what handlers use, so these do
-- not count against it, and nor does the one copy of each that may be on its way to a queue.

---@class moonpost.Holding
---@field private limits moonpost.Limits
---@field private limit_memory fun(bytes: integer)
---@field private held integer
---@field private dropped integer The bytes that were settled since the last collection of ours.
local Holding = {}
Holding.__index = Holding

---@param host moonpost.Host
---@param limits moonpost.Limits
---@return moonpost.Holding
function Holding.new(host, limits)
  local limit_memory = host.limit_memory or host.system.limit_memory
  return setmetatable({ limit_memory = limit_memory, limits = limits, held = 0, dropped = 0 }, Holding)
end

---@param limits moonpost.Limits
function Holding:apply(limits)
  self.limits = limits
  self:add(0)
end

---@param bytes integer More or fewer.
---@return boolean full
function Holding:add(bytes)
  local limits = self.limits
  self.held, self.dropped = self.held + bytes, self.dropped - math.min(bytes, 0)
  if self.dropped > limits.memory // 4 then
    -- Lua's string functions ask for memory without collecting first, so this garbage could fail a handler.
    self.dropped = 0
    collectgarbage()
  end
  self.limit_memory(limits.memory + 2 * self.held)
  return self.held >= limits.held
end

return Holding
