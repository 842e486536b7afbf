-- The code that a worker has beside what it runs: the release before, for a rollback, and a canary's.

local Canary = require "moonpost.worker.canary"
local release = require "moonpost.app.release"
local text = require "moonpost.text"

local COMPARE_SECONDS = 5

---@class moonpost.Releases
---@field canary? moonpost.Canary The newest that it has heard of, which may be over.
---@field previous? moonpost.Code
---@field private worker moonpost.Worker
---@field private ordered? string The token of the canary that Redis has now.
---@field private replaced_at? number When `previous` was replaced, in Unix seconds.
---@field private compared? { at: number, generation: integer, file: string? }
local Releases = {}
Releases.__index = Releases

---@param worker moonpost.Worker
---@return moonpost.Releases
function Releases.new(worker)
  return setmetatable({ worker = worker }, Releases)
end

---@param old moonpost.Generation One that another has just replaced.
function Releases:replaced(old)
  if old.release ~= self.worker.generation.release then
    self.previous, self.replaced_at = old:code(), self.worker.host.time()
  end
end

---@param name string A release.
---@return moonpost.Code?
function Releases:find(name)
  for _, code in ipairs { self.previous or false, self.canary and self.canary.code } do
    if code and code.release == name then
      return code
    end
  end
end

---@param reason string
function Releases:drop_canary(reason)
  if self.canary then
    self.canary:drop(reason)
  end
end

---Follows what a heartbeat has brought.
---@param order? moonpost.CanaryOrder
---@param lapses_at number
---@param first boolean The order is older than this worker, which has no old code to compare with.
---@return moonpost.Canary? canary One that is new, and has to be loaded.
function Releases:hear(order, lapses_at, first)
  local token, fresh = order and order.token, nil
  if token ~= self.ordered then
    self:drop_canary "its command has ended it, or is gone"
    fresh = order and not first and Canary.new(self.worker, order) or nil
    self.canary, self.ordered = fresh or self.canary, token
  end
  if self.canary and self.canary.order.token == token then
    self.canary:renew(lapses_at)
  end
  return fresh
end

---@param report moonpost.WorkerReport
function Releases:add_to(report)
  local generation, now, canary = self.worker.generation, self.worker.loop.now(), self.canary
  local compared = self.compared
  if not (compared and compared.generation == generation.number and now - compared.at < COMPARE_SECONDS) then
    compared = { at = now, generation = generation.number, file = release.changed_file(generation) }
    self.compared = compared
  end
  report.release, report.changed_file = generation.release, compared.file and text.utf8(compared.file)
  report.previous = self.previous and { release = self.previous.release, replaced_at = self.replaced_at }
  if canary and canary.order.token == self.ordered then
    report.canary = canary:report()
    report.declares = table.concat({ report.declares, table.unpack(text.keys(canary.declared)) }, " ")
  end
end

return Releases
