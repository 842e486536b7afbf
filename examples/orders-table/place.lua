-- moonpost exec place.lua ID CENTS

local moonpost = require "moonpost"
local orders = require "orders"

local id, cents = math.tointeger(tonumber(arg[1] or "")), math.tointeger(tonumber(arg[2] or ""))
assert(id and cents, "usage: moonpost exec place.lua ID CENTS")

moonpost.sql.execute "CREATE TABLE IF NOT EXISTS orders (id bigint PRIMARY KEY, cents integer NOT NULL)"
orders.place { id = id, cents = cents }
print("placed order " .. id)
