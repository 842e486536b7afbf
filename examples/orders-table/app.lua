-- An order service whose messages are rows of a table, written in the order's own transaction.

return {
  name = "tableshop",
  tables = { orders = { table = "moonpost_messages" } },
  routes = { ["order.created"] = { exchange = "tableshop.orders" } },
  consumers = {
    revenue = {
      exchange = "tableshop.orders",
      bind = "order.created",
      handler = function(msg)
        msg:write("INCRBY", "tableshop:revenue", msg.data.cents)
      end,
    },
  },
}
