-- Keeps each order's history in the order of its events, whatever fails on the way.

local moonpost = require "moonpost"

return {
  name = "history",
  routes = {
    ["order.changed"] = { exchange = "orders" },
  },
  consumers = {
    history = {
      exchange = "orders",
      bind = "order.changed",
      -- The key is the one that the message was sent with. One order's events run one at a time, on any worker.
      ordered = true,
      retry = { first = "1s", max = "1m", attempts = 10, jitter = 0.2 },
      lease = "3s",
      handler = function(msg)
        -- This stands for whatever can go wrong with one order alone.
        if moonpost.redis.call("SISMEMBER", "history:locked", msg.key) == 1 then
          error("order " .. msg.key .. " is locked")
        end
        msg:write("RPUSH", "history:" .. msg.key, msg.data.event)
        moonpost.log.info("noted", { order = msg.key, event = msg.data.event })
      end,
    },
  },
}
