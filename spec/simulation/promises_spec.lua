-- `./dev simulate N` runs this file with N seeds.

local Faults = require "moonpost.simulation.faults"
local desk = require "spec.simulation.desk"
local shop = require "spec.simulation.shop"
local simulation = require "moonpost.simulation"

local QUICK, QUICK_WITH_KEYS = 150, 40

it("keeps the promises whatever the faults", function()
  local counts = simulation.run(shop { seeds = QUICK })
  if not simulation.order then
    for _, kind in ipairs { "commits", "replays", "ahead", table.unpack(Faults.KINDS) } do
      assert.is_true((counts[kind] or 0) >= 5, "too few of " .. kind)
    end
  end
end)

it("keeps the promises about keys and batches whatever the faults", function()
  assert.is_true(simulation.run(desk { seeds = QUICK_WITH_KEYS }).commits > 0)
end)
