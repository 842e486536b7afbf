-- Gives a staged send the same id on every run of its message, since a step or a wait may have kept that id.
--
-- An id is made from a seed, the last wait that the run has passed, the route, and a count. The seed is new for each
-- message, and is stored with whatever the ledger first records of it.

local native = require "moonpost.native"

---@class moonpost.StagedIds
---@field package origin moonpost.Origin The worker's, with these ids in place of its own.
---@field seed string
---@field package counts table<string, integer>
---@field package place string
local StagedIds = {}
StagedIds.__index = StagedIds

---@return string
function StagedIds:uuid()
  local count = (self.counts[self.place] or 0) + 1
  self.counts[self.place] = count
  return native.uuids(native.digest(self.seed .. self.place .. count) .. self.seed:sub(1, 2))[1]
end

---@param attempt moonpost.Attempt
---@param route any
---@return moonpost.Origin origin For its next send on this route.
function StagedIds.origin_for(attempt, route)
  local self, origin = attempt.ids, attempt.consumer.needs.origin
  if not self then
    local seed = attempt.history and attempt.history.seed or origin.ids:token()
    self = setmetatable({ seed = seed, counts = {} }, StagedIds)
    self.origin, attempt.ids = setmetatable({ ids = self }, { __index = origin }), self
  end
  self.place = ("%d %s "):format(attempt.passed or 0, type(route) == "string" and route or "")
  return self.origin
end

return StagedIds
