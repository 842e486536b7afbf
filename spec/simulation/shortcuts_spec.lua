-- The simulation can fail: it catches each shortcut that is put into the real code.

local mutant = require "spec.simulation.mutant"

-- Far more than any of them needs, so that a change to the roles, which changes what each seed means, does no harm.
local MOST_SEEDS = 2000

local function seeds_after(first)
  local seeds = { first }
  for seed = 1, MOST_SEEDS do
    seeds[#seeds + 1] = seed
  end
  return seeds
end

describe("the simulation catches a Moonpost that", function()
  local shortcuts = { table.unpack((require "spec.simulation.shortcuts")) }
  for _, shortcut in ipairs(require "spec.simulation.field_shortcuts") do
    shortcuts[#shortcuts + 1] = shortcut
  end
  for _, file in ipairs { "spec.simulation.key_shortcuts", "spec.simulation.release_shortcuts" } do
    for _, shortcut in ipairs((require(file))) do
      shortcuts[#shortcuts + 1], shortcut.workload = shortcut, "spec.simulation.desk"
    end
  end
  for _, shortcut in ipairs(require "spec.simulation.workflow_shortcuts") do
    shortcuts[#shortcuts + 1], shortcut.workload = shortcut, "spec.simulation.saga"
  end
  for _, shortcut in ipairs(shortcuts) do
    it(shortcut.name, function()
      mutant(shortcut, function()
        local simulation = require "moonpost.simulation"
        local options = require(shortcut.workload or "spec.simulation.shop")(shortcut.under)
        options.seeds, options.leaks = seeds_after(shortcut.seed), shortcut.breaks == "no key leaks"
        local held, err = pcall(simulation.run, options)
        assert.is_false(held)
        assert.is_true(err.promise == shortcut.breaks or err.promise == (shortcut.or_breaks or false), tostring(err))
        assert.is_nil(err.message:find "It went otherwise")
        if err.seed > 20 and err.seed ~= shortcut.seed then
          print(("to spare the search, give %q `seed = %d`"):format(shortcut.name, err.seed))
        end
      end)
    end)
  end
end)

it("refuses a patch whose text is gone", function()
  assert.error_matches(function()
    mutant({ { "roles.failed", "no such text", "" } }, error)
  end, "roles.failed no longer has the text to patch")
end)
