-- Counts what this process has done, through all generations, for the metrics and for its reports.

---@class moonpost.ConsumerTally
---@field outcomes { done: integer, duplicate: integer, retried: integer, failed: integer, excused: integer, deferred: integer }
---@field buckets integer[] Handler runs by their time: one count for each bound, and one for longer runs.
---@field seconds number

---@class moonpost.Tally
---@field sends { accepted: integer, confirmed: integer, refused: integer }
---@field webhooks table<string, table<moonpost.WebhookOutcome, integer>> An entry appears with its first request.
---@field consumers table<string, moonpost.ConsumerTally> An entry appears when it is first read.
local Tally = {}
Tally.__index = Tally

local BOUNDS = { 0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30 }
Tally.BOUNDS = BOUNDS
Tally.WEBHOOK_OUTCOMES = { "accepted", "rejected", "error", "too_large", "unavailable" }

local Consumers = {
  __index = function(consumers, name)
    local buckets = {}
    for index = 1, #BOUNDS + 1 do
      buckets[index] = 0
    end
    local outcomes = { done = 0, duplicate = 0, retried = 0, failed = 0, excused = 0, deferred = 0 }
    consumers[name] = { outcomes = outcomes, buckets = buckets, seconds = 0 }
    return consumers[name]
  end,
}

---@return moonpost.Tally
function Tally.new()
  local sends = { accepted = 0, confirmed = 0, refused = 0 }
  return setmetatable({ sends = sends, webhooks = {}, consumers = setmetatable({}, Consumers) }, Tally)
end

---@return moonpost.Listeners
function Tally:listeners()
  ---@type table<string, function>
  local on, sends, consumers = {}, self.sends, self.consumers
  for _, event in ipairs { "accepted", "confirmed" } do
    on[event] = function(envelopes)
      sends[event] = sends[event] + #envelopes
    end
  end
  function on.webhook(name, outcome)
    local outcomes = self.webhooks[name] or {}
    self.webhooks[name], outcomes[outcome] = outcomes, (outcomes[outcome] or 0) + 1
  end
  function on.refused()
    sends.refused = sends.refused + 1
  end
  for _, event in ipairs { "duplicate", "retried", "failed", "excused", "deferred" } do
    on[event] = function(delivery)
      local outcomes = consumers[delivery.consumer].outcomes
      outcomes[event] = outcomes[event] + 1
    end
  end
  function on.done(deliveries)
    local outcomes = consumers[deliveries[1].consumer].outcomes
    outcomes.done = outcomes.done + #deliveries
  end
  function on.kept(delivery)
    on.done { delivery }
  end
  function on.ended(delivery, seconds)
    local tally, index = consumers[delivery.consumer], 1
    while seconds > (BOUNDS[index] or math.huge) do
      index = index + 1
    end
    local buckets = tally.buckets
    buckets[index], tally.seconds = buckets[index] + 1, tally.seconds + seconds
  end
  return on
end

return Tally
