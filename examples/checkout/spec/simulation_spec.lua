local moonpost = require "moonpost"
local simulation = require "moonpost.simulation"

local ORDERS, ITEMS, PRICE = 3, { { name = "tea" }, { name = "cup" } }, 30

local function booked(sim, book, account)
  return tonumber(sim.redis:call("HGET", "{books}:" .. book, account)) or 0
end

-- A message that is left in the failed store has its order half done, so less may be booked then, but never more.
local function check(sim, found, expected)
  assert(found == expected or (found < expected and sim:failed()[1]), ("%d in place of %d"):format(found, expected))
end

it("keeps stock and money right under faults, whenever the payments come", function()
  simulation.run {
    seeds = 8,
    workload = function(sim)
      for id = 1, ORDERS do
        local delay = sim.random:pick { "0s", "10m", "30m", "2h", "never" }
        sim:run(function()
          moonpost.send("order.created", { id = id, items = ITEMS }, { id = id })
          if delay ~= "never" then
            moonpost.send("payment.confirmed", { order = id, amount = PRICE }, { id = id, delay = delay })
          end
        end)
      end
    end,
    invariants = {
      ["each item is on the shelf, or packed and paid for"] = function(sim)
        check(sim, 0, booked(sim, "stock", "reserved"))
        check(sim, booked(sim, "stock", "packed"), booked(sim, "money", "earned") // PRICE * #ITEMS)
      end,
      ["each payment is earned or refunded, once"] = function(sim)
        local settled = booked(sim, "money", "earned") + booked(sim, "money", "refunded")
        check(sim, settled, #sim:done "checkout.events" * PRICE)
      end,
    },
  }
end)
