-- `require "moonpost.simulation"`: runs an app's real roles through many seeds of faults, and checks Moonpost's promises
-- and the app's own invariants after each.

local Faults = require "moonpost.simulation.faults"
local Run = require "moonpost.simulation.run"
local Trace = require "moonpost.simulation.trace"
local errors = require "moonpost.errors"
local schema = require "moonpost.app.schema"
local text = require "moonpost.text"

local SHOWN_LINES, SHOWN_VIOLATIONS = 80, 5

---@alias moonpost.simulation.Fault "crash"|"restart"|"pause"|"cut"|"silence"|"outage"|"block"|"nack"|"return"|"duplicate"|"purge"|"clock"|"reload"|"hold"|"interrupt"|"doubt"|"deploy"|"canary"|"rollback"|"limit"|"expires"|"discard"

---@class moonpost.simulation.Options
---@field workload fun(sim: moonpost.simulation.Sim) Sets the stubs and schedules the work, anew for each seed.
---@field invariants? table<string, fun(sim: moonpost.simulation.Sim): any, any> Each fails as a handler does.
---@field app? string|table The path of app.lua, which is the default; or what it would return.
---@field next_app? string|table The version that "deploy", "canary" and "rollback" roll out. It has the same routes and consumers.
---@field env? table<string, string>
---@field seeds? integer|integer[] Seeds 1 to 20 by default. `moonpost test --simulate N` overrides it.
---@field workers? integer Two or three by default, as the seed chooses.
---@field faults? moonpost.simulation.Fault[] By default all from "crash" to "reload".
---@field patience? moonpost.Duration Checks that no consumer starves for longer.
---@field leaks? boolean Checks that Redis keeps nothing of a message once its windows have passed.
---@field replay? boolean False keeps the operator from replaying failed messages.
---@field uncertain? fun(sim: moonpost.simulation.Sim, failure: moonpost.Failure): "happened"|"rerun"|nil The operator's word on an uncertain step. Without one, the message stays failed.
---@field stand_in? string[] Routes whose consumers are in other apps.
---@field spread? moonpost.Duration The work is scheduled within this span; "1s" by default.
---@field within? moonpost.Duration All must have come to rest by then; "30d" by default.

local function an_app(value, path)
  return type(value) == "table" and value or schema.of_type "string"(value, path)
end

local a_seed = schema.integer(0, 1 << 53)
local check = schema.record {
  workload = { schema.callable, required = "function(sim) ... end" },
  invariants = { schema.map(schema.text(1, 1000), schema.callable), default = {} },
  app = { an_app, default = "app.lua" },
  next_app = { an_app },
  env = { schema.map(schema.text(1, 255), schema.of_type "string"), default = {} },
  seeds = {
    function(value, path)
      return (type(value) == "table" and schema.list(a_seed) or schema.integer(1, 1 << 53))(value, path)
    end,
    default = 20,
  },
  workers = { schema.integer(1, 100) },
  faults = { schema.list(schema.choice(table.unpack(Faults.WITH_WORKFLOWS)), true), default = Faults.DEFAULT },
  patience = { schema.duration "1ms" },
  leaks = { schema.of_type "boolean", default = false },
  replay = { schema.of_type "boolean", default = true },
  uncertain = { schema.callable },
  stand_in = { schema.list(schema.text(1, 200), true), default = {} },
  spread = { schema.duration "0s", default = "1s" },
  within = { schema.duration "1s", default = "30d" },
}

---What the command line asks of every simulation.
---@class moonpost.simulation.Order
---@field first integer
---@field count integer
---@field show? fun(seed: integer, lines: string[]) Takes each seed's whole trace.
---@field progress? fun(done: integer, total: integer, counts: table<string, integer>?) Called before the first seed and after each. The counts come at the end, if all have held.
---@field taken? boolean A simulation has run.

---@class moonpost.simulation
---@field order? moonpost.simulation.Order
local simulation = {}

---@param plan table
---@param seed integer
---@param result moonpost.simulation.Result
---@return string
local function report(plan, seed, result)
  local lines, seen, first = {}, {}, result.violations[1]
  for _, violation in ipairs(result.violations) do
    local line = ("seed %d breaks %s: %s"):format(seed, text.quote(violation.promise), violation.message)
    lines[#lines + 1], seen[line] = not seen[line] and #lines < SHOWN_VIOLATIONS and line or nil, true
  end
  if result.trace then
    return table.concat(lines, "\n")
  end
  local again = Run.seed(plan, seed, true)
  if not again.violations[1] or again.violations[1].message ~= first.message then
    lines[#lines + 1] = "It went otherwise when run again: does the app or the workload use math.random, the order of "
      .. "`pairs`, or state that outlives a seed?"
  end
  local trace = first.id and Trace.about(again.trace, first.id) or again.trace --[=[@as string[]]=]
  local skipped = math.max(0, #trace - SHOWN_LINES)
  lines[#lines + 1] = skipped > 0 and ("      ... %d lines before"):format(skipped) or nil
  table.move(trace, skipped + 1, #trace, #lines + 1, lines)
  lines[#lines + 1] = ("For the whole trace: moonpost test --replay %d"):format(seed)
  return table.concat(lines, "\n")
end

---Runs the seeds. At the first that breaks a promise or an invariant, it raises an error of code "violation" with the
---fields `seed` and `promise`, and with the trace in its message.
---@param options moonpost.simulation.Options
---@return table<string, integer> counts Of faults by kind, and of `commits` and `replays`, over all seeds.
function simulation.run(options)
  local plan, order, counts = check(options, "simulation.run"), simulation.order, {}
  local listed = not order and type(plan.seeds) == "table" and plan.seeds
  order = order or { first = 1, count = listed and #listed or plan.seeds }
  order.taken = true
  local progress = order.progress or function() end
  progress(0, order.count)
  for index = 1, order.count do
    local seed = listed and listed[index] or order.first + index - 1
    local result = Run.seed(plan, seed, order.show ~= nil)
    if order.show then
      order.show(seed, result.trace)
    end
    for name, count in pairs(result.counts) do
      counts[name] = (counts[name] or 0) + count
    end
    local broken = result.violations[1]
    progress(index, broken and index or order.count, not broken and index == order.count and counts or nil)
    if broken then
      error(errors.new("violation", report(plan, seed, result), { seed = seed, promise = broken.promise }), 0)
    end
  end
  return counts
end

return simulation
