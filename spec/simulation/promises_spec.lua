-- `./dev simulate N` runs this file with N seeds.

local Faults = require "moonpost.simulation.faults"
local desk = require "spec.simulation.desk"
local saga = require "spec.simulation.saga"
local shop = require "spec.simulation.shop"
local simulation = require "moonpost.simulation"
local support = require "spec.support"

-- The simulation is nearly all Lua, so the sanitizers get a fifth of them.
local SHARE = support.asan and 5 or 1
local QUICK, QUICK_WITH_KEYS, QUICK_WITH_WAITS = 150 // SHARE, 40 // SHARE, 50 // SHARE

-- The usual seeds must bring each of these about, or they would show nothing of it.
local function expect_each(counts, least, names)
  for _, name in ipairs((simulation.order or support.asan) and {} or names) do
    assert.is_true((counts[name] or 0) >= least, "too few of " .. name)
  end
end

it("keeps the promises whatever the faults", function()
  local counts = simulation.run(shop { seeds = QUICK })
  expect_each(counts, 5, { "commits", "replays", "ahead", table.unpack(Faults.KINDS) })
end)

it("keeps the promises about keys and batches whatever the faults", function()
  assert.is_true(simulation.run(desk { seeds = QUICK_WITH_KEYS }).commits > 0)
end)

it("keeps the promises about workflows whatever the faults", function()
  local counts = simulation.run(saga { seeds = QUICK_WITH_WAITS })
  expect_each(counts, 3, { "sleep", "wait", "gather", "undone", "replays" })
end)

it("keeps them through canaries and rollbacks", function()
  local faults = { "canary", "canary", "canary", "rollback", "rollback", "crash", "pause", "outage" }
  local counts = simulation.run(desk { seeds = QUICK_WITH_KEYS, faults = faults, steady = true, spread = "1500ms" })
  expect_each(counts, 3, { "tried", "promoted", "dropped", "rolled_back" })
end)
