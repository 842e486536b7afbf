-- moonpost exec place.lua ID CENTS

local orders = require "orders"

local id, cents = math.tointeger(tonumber(arg[1] or "")), math.tointeger(tonumber(arg[2] or ""))
assert(id and cents, "usage: moonpost exec place.lua ID CENTS")

orders.place { id = id, cents = cents }
print("placed order " .. id)
