-- An order goes from a row in the shop's database, through RabbitMQ, to a row in the books' database, once.

return {
  name = "tableshop",
  databases = { "books" },
  tables = { orders = { table = "moonpost_messages" } },
  inbox = { database = "books" },
  routes = { ["order.created"] = { exchange = "tableshop.orders" } },
  consumers = {
    revenue = {
      exchange = "tableshop.orders",
      bind = "order.created",
      handler = function(msg)
        -- The table has no unique key, so a plain INSERT would add the order again after a crash.
        msg:transaction("book", function(tx)
          tx.execute("INSERT INTO revenue (order_id, cents) VALUES (?, ?)", msg.data.id, msg.data.cents)
        end)
      end,
    },
  },
}
