-- What this app sends (routes) and what it handles (consumers).

---@type moonpost.App
local app = {
  name = "@NAME@",
  routes = {
    ["order.created"] = { exchange = "@NAME@" },
  },
  consumers = {
    thanks = {
      exchange = "@NAME@",
      bind = "order.created",
      retry = { "10s", "1m", "5m" }, -- The waits between attempts.
      handler = require "handlers.thanks",
    },
  },
}

return app
