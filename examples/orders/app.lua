-- A shop: each order is charged once, and each charge is followed by a shipment.

return {
  name = "shop",
  routes = {
    ["order.created"] = { exchange = "orders" },
    ["order.paid"] = { exchange = "orders" },
  },
  consumers = {
    billing = {
      exchange = "orders",
      bind = "order.created",
      retry = { "500ms", "1s" }, -- Three attempts. The waits are short so that the demo is.
      handler = require "handlers.billing",
    },
    shipping = {
      exchange = "orders",
      bind = "order.paid",
      handler = require "handlers.shipping",
    },
  },
}
