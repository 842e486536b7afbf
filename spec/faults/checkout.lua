-- Brings examples/checkout into a load, and holds it to its books. It reads none of Moonpost's counters.

local support = require "spec.support"

local ITEMS, PRICE, SETTLE_SECONDS = 2, 30, 120
local ASKED = "Please pay within 30 minutes."
local SERVED = "2 of 2 items are on their way. How did we do? " .. ASKED

local checkout = {}

function checkout.add_files(files)
  local handler, timeouts = support.read("examples/checkout/checkout.lua"):gsub('"30m"', '"2s"')
  local shortened, sleeps = handler:gsub('"3d"', '"1s"')
  assert(timeouts == 1 and sleeps == 1, "the example's waits have changed")
  files["checkout.lua"], files["shop.lua"] = shortened, support.read "examples/checkout/app.lua"
  files["books.lua"] = support.read "examples/checkout/books.lua"
  files["orders.lua"] = support.read "spec/faults/workload/orders.lua"
end

-- What is wrong, or still missing.
local function complaints(call, name, count)
  local found = { orders = count, served = 0 }
  for number = 1, count do
    local told = call("LRANGE", "told:" .. number, 0, -1)
    table.sort(told)
    told = table.concat(told, " ")
    found.served = found.served + (told == SERVED and 1 or 0)
    -- The broker had the payment of every fourth order before the order was sent, so no timeout may undo that one.
    if told ~= SERVED and (told ~= ASKED or number % 4 == 0) and not found[5] then
      found[#found + 1] = ("the customer of order %d was told %q"):format(number, told)
    end
  end
  for _, account in ipairs {
    { "stock", "reserved", 0 },
    { "stock", "packed", ITEMS * found.served },
    { "money", "earned", PRICE * found.served },
    { "money", "refunded", PRICE * (count - found.served) },
  } do
    local booked = tonumber(call("HGET", "{books}:" .. account[1], account[2])) or 0
    found[#found + 1] = booked ~= account[3] and ("%d are %s, not %d"):format(booked, account[2], account[3]) or nil
  end
  for kind in ("waiting waiters items gathered"):gmatch "%S+" do
    local left = call("KEYS", ("{%s:*}:%s:*"):format(name, kind))[1]
    found[#found + 1] = left and ("%q is left behind"):format(left)
  end
  return found
end

-- Ends the orders. Returns the list of broken promises, with the figures `orders` and `served`.
function checkout.tally(load)
  local count, tally
  load.app:write("last", "yes")
  support.eventually(function()
    load:read("ordered", "I4", function(last)
      count = last
    end)
    return count
  end, "the last payments", SETTLE_SECONDS)
  local call = support.redis(load.redis())
  pcall(support.eventually, function()
    tally = complaints(call, load.app.name, count)
    return not tally[1]
  end, "the orders to end", SETTLE_SECONDS)
  return tally
end

return checkout
