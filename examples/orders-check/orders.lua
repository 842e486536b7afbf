-- Places an order, and finds it again when its message has to be resent.

local moonpost = require "moonpost"

local orders = {}

function orders.place(order)
  moonpost.transaction("order.created", tostring(order.id), function()
    moonpost.sql.execute("INSERT INTO orders (id, cents) VALUES (?, ?)", order.id, order.cents)
    return order
  end)
end

-- The database is the only witness of whether the order was committed.
function orders.find(id)
  return moonpost.sql.one("SELECT id, cents FROM orders WHERE id = ?", id) or moonpost.ROLLED_BACK
end

return orders
