-- The app of the `keys` scenario. settings.lua has its consumer's further keys, and its handler if not the usual one.

local moonpost = require "moonpost"
local work = require "settings"

work.exchange, work.bind = "$APP", "job"
work.handler = work.handler or function(msg)
  moonpost.state.handle(msg)
end
return { name = "$APP", routes = { job = { exchange = "$APP" } }, consumers = { work = work } }
