-- An order service that stores no message. It checks later that each one was consumed, and sends it again if not.

local orders = require "orders"

return {
  name = "checkshop",
  routes = {
    ["order.created"] = {
      exchange = "checkshop.orders",
      delivery = "check",
      check_after = { "1m", "5m", "20m" },
      resend = orders.find,
    },
  },
  consumers = {
    revenue = {
      exchange = "checkshop.orders",
      bind = "order.created",
      handler = function(msg)
        msg:write("INCRBY", "checkshop:revenue", msg.data.cents)
      end,
    },
  },
}
