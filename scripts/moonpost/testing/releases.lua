-- `t:canary` and `t:rollback`: the real commands, against the kit's workers.

local canary = require "moonpost.operations.canary"
local errors = require "moonpost.errors"
local operations = require "moonpost.operations.fleet"
local operator = require "moonpost.testing.operator"
local schema = require "moonpost.app.schema"

local PATIENCE_SECONDS = 3600

local check = schema.record {
  share = { canary.share, default = "10%" },
  span = { schema.duration "1s", default = "2m" },
}

---It changes as the clock moves.
---@class moonpost.testing.Canary
---@field outcome "running"|"promoted"|"dropped"
---@field reason? string Why it was dropped.
---@field old moonpost.SideCounts Of all consumers, as is the next.
---@field new moonpost.SideCounts
---@field command moonpost.testing.Command

local releases = {}

---@param world moonpost.testing.World
---@param fleet moonpost.testing.Fleet
---@param name string
---@param app? string|table
---@param given table
---@return moonpost.testing.Canary
function releases.canary(world, fleet, name, app, given)
  local terms, seen = check(given, "t:canary"), { outcome = "running" }
  local function on_look(summary)
    seen.old, seen.new, seen.everywhere = summary.old, summary.new, summary.workers >= #fleet.members
  end
  fleet:deploy(app or fleet.options.app)
  seen.command = operator.start(world, fleet, name, function(worker)
    local ok, result = pcall(canary.run, worker, { share = terms.share, seconds = terms.span, on_look = on_look })
    seen.outcome, seen.reason = ok and result.outcome or "dropped", not ok and tostring(result) or result.reason
    return result
  end)
  world:advance(PATIENCE_SECONDS, function()
    return seen.command.ended or seen.everywhere
  end)
  return seen.command.ended and errors.raise("refused", "%s", seen.reason) or seen
end

---@param world moonpost.testing.World
---@param fleet moonpost.testing.Fleet
---@param name string
function releases.rollback(world, fleet, name)
  local command = operator.start(world, fleet, name, operations.rollback)
  world:advance(PATIENCE_SECONDS, function()
    return command.ended
  end)
  for _, answer in ipairs(errors.check(command.result, command.err)) do
    if not answer.ok then
      errors.raise("refused", "worker %s refused: %s", answer.worker, answer.error)
    end
  end
end

return releases
