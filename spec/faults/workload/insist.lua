-- Sends until the message is accepted.

local moonpost = require "moonpost"

return function(route, data, options)
  while not pcall(moonpost.send, route, data, options) do
    moonpost.sleep "100ms"
  end
end
