-- Kinds of fault that are no single event, but hold for a whole seed: the broker's policies, and a hasty operator.

local EXPIRES_SECONDS = 60

---@class moonpost.simulation.Condition
---@field chance number That a seed has it, if it is allowed.
---@field apply fun(faults: moonpost.simulation.Faults) Called at the start and before each fault.

---@type table<string, moonpost.simulation.Condition>
local conditions = {}

-- Faults that can end a consumer's connection, which returns its deliveries whatever Moonpost does.
local BREAKING = { "crash", "pause", "cut", "silence", "outage", "block" }

-- The limit rises with each such fault, so only Moonpost's own requeues can use it up. One is allowed, which keeps a
-- message in its place where order matters.
conditions.limit = {
  chance = 0.4,
  apply = function(faults)
    local struck, breaks = faults.struck, 0
    for _, kind in ipairs(BREAKING) do
      breaks = breaks + (struck[kind] or 0)
    end
    -- A worker that stops while a server is away has to leave its deliveries to the broker.
    local limit = 1 + breaks * (1 + (struck.restart or 0))
    faults.run.broker:policy { name = "simulation", operator = true, ["delivery-limit"] = limit }
  end,
}

conditions.expires = {
  chance = 0.1,
  apply = function(faults)
    if faults.longest_stride == math.huge then
      -- Workers keep their queues alive from a poll, which must not be skipped for long.
      faults.longest_stride = EXPIRES_SECONDS / 6
      faults.run.broker:policy { name = "simulation", expires = EXPIRES_SECONDS * 1000 }
    end
  end,
}

conditions.discard = {
  chance = 0.2,
  apply = function(faults)
    faults.discards = true
  end,
}

return conditions
