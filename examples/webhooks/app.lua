-- Tells a partner about shipments, no faster than it allows, and not at all while it is down.

return {
  name = "webhooks",
  routes = {
    ["order.shipped"] = { exchange = "orders" },
  },
  consumers = {
    partner = {
      exchange = "orders",
      bind = "order.shipped",
      retry = { "10s", "1m", "10m" },
      -- All workers share both, and waiting on them costs no attempts.
      rate = { limit = 10, per = "1s" },
      breaker = { failures = 5, cooldown = "30s" },
      handler = require "handlers.partner",
    },
  },
}
