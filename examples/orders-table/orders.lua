-- Places an order. An application in any language does the same with two INSERTs.

local moonpost = require "moonpost"

local orders = {}

function orders.place(order)
  moonpost.sql.transaction(function(tx)
    tx.execute("INSERT INTO orders (id, cents) VALUES (?, ?)", order.id, order.cents)
    tx.execute("INSERT INTO moonpost_messages (route, body) VALUES ('order.created', ?)", moonpost.json.encode(order))
  end)
end

return orders
