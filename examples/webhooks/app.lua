-- Tells a partner about shipments, no faster than it allows, and not at all while it is down.
-- Takes the partner's signed reports of deliveries.

local moonpost = require "moonpost"
local signature = require "signature"

local SECRET = moonpost.secret "PARTNER_SECRET"

return {
  name = "webhooks",
  routes = {
    ["order.shipped"] = { exchange = "orders" },
    ["shipment.delivered"] = { exchange = "orders" },
  },
  webhooks = {
    partner = {
      route = "shipment.delivered",
      max_size = "64KiB",
      verify = function(request)
        return signature.verify(SECRET, request)
      end,
    },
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
    delivered = {
      exchange = "orders",
      bind = "shipment.delivered",
      handler = function(msg)
        moonpost.log.info("delivered", { shipment = msg.data.shipment })
      end,
    },
  },
}
