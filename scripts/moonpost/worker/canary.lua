-- A worker's part in a canary: a second generation, which runs a share of the attempts for as long as the command that
-- started it keeps renewing its order in Redis. The command judges; see operations/canary.lua.

local text = require "moonpost.text"

local LAPSED = "it has heard nothing of the command for too long (one of them has died, frozen or lost Redis)"

---@class moonpost.CanaryOrder
---@field token string
---@field share number Between 0 and 1.
---@field seconds number For how long it is to run.
---@field test? boolean

---@class moonpost.CanaryReport: moonpost.CanaryOrder
---@field state "loading"|"running"|"dropped"|"promoted"
---@field beats integer Grows for as long as the worker lives.
---@field release? string Once it has loaded, as are the next two.
---@field elapsed? number
---@field counts? table<string, moonpost.Sides> By consumer.
---@field reason? string Why it was dropped.

---@class moonpost.Canary
---@field order moonpost.CanaryOrder
---@field state "loading"|"running"|"dropped"|"promoted"
---@field generation? moonpost.Generation While it runs.
---@field code? moonpost.Code Outlasts a drop, since the command may have promoted it meanwhile.
---@field declared moonpost.InventoryItems The queues and bindings that were made for it.
---@field package worker moonpost.Worker
---@field package counts table<string, moonpost.Sides>
---@field package beats integer
---@field package lapses_at number
---@field package timer? moonpost.Timer
---@field package began? number
---@field package reason? string
local Canary = {}
Canary.__index = Canary

---@param worker moonpost.Worker
---@param order moonpost.CanaryOrder
---@return moonpost.Canary
function Canary.new(worker, order)
  local self = { worker = worker, order = order, state = "loading", counts = {}, declared = {}, beats = 0 }
  return setmetatable(self, Canary)
end

---@return boolean
function Canary:is_over()
  return self.state == "dropped" or self.state == "promoted"
end

---@param lapses_at number When the order ends, unless the command renews it.
function Canary:renew(lapses_at)
  local loop = self.worker.loop
  if self.timer then
    self.timer:cancel()
  end
  self.lapses_at, self.beats = lapses_at, self.beats + 1
  self.timer = not self:is_over()
      and loop:after(math.max(0, lapses_at - loop.now()), function()
        self.timer = nil
        self:drop(LAPSED)
      end)
    or nil
end

---@package
---@param terms? moonpost.TrialTerms
---@param listeners moonpost.Listeners
function Canary:apply(terms, listeners)
  local worker = self.worker
  if worker.parts.consumers then
    worker.parts.consumers:try(terms)
  end
  worker.events:subscribe("canary", listeners)
  worker.presence:refresh()
end

---Its tasks start too, since its handlers may depend on them.
---@param generation moonpost.Generation
function Canary:begin(generation)
  local worker, share = self.worker, self.order.share
  self.state, self.generation, self.code, self.began = "running", generation, generation:code(), worker.loop.now()
  generation.on_trial = true
  generation:activate()
  -- By chance and not by turns, which a pattern in the traffic could keep in step with.
  local function chosen(wanted)
    wanted = wanted or string.unpack("I3", worker.host.random(3)) < share * (1 << 24)
    return wanted and worker.loop.now() < self.lapses_at
  end
  self:apply({ generation = generation, chosen = chosen, counts = self.counts }, {
    write_refused = function(delivery)
      local sides = self.counts[delivery.consumer]
      local side = sides and sides[delivery.attempt.generation == generation and "new" or "old"]
      if side then
        side.failures = math.min(side.attempts, side.failures + 1)
      end
    end,
  })
  worker.log:info("a canary has begun", { release = generation.release, share = ("%g%%"):format(100 * share) })
end

---Attempts that are running end on their own code.
---@package
---@param state "dropped"|"promoted"
---@return moonpost.Generation?
function Canary:finish(state)
  local generation = self.generation
  self.state, self.generation, self.declared = state, nil, {}
  self:renew(0)
  self:apply(nil, {})
  return generation
end

---@param reason string
function Canary:drop(reason)
  if not self:is_over() then
    local generation = self:finish "dropped"
    if generation then
      generation:retire()
    end
    self.reason = text.clip(reason, 4000)
    self.worker.log:warn("the canary is dropped: " .. reason, { release = self.code and self.code.release })
  end
end

---For a generation that the worker is about to adopt.
function Canary:promote()
  assert(self:finish "promoted").on_trial = nil
end

---@return moonpost.CanaryReport
function Canary:report()
  local order = self.order
  return {
    token = order.token,
    share = order.share,
    seconds = order.seconds,
    state = self.state,
    beats = self.beats,
    release = self.code and self.code.release,
    elapsed = self.began and self.worker.loop.now() - self.began,
    counts = self.began and self.counts,
    reason = self.reason,
  }
end

return Canary
