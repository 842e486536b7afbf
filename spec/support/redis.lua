-- A plain Redis client, with which a spec looks at a server from outside.

local connect = require "spec.support.socket"
local servers = require "spec.support.servers"

-- Returns `call(command, ...)`, which gives false for a nil reply and raises on an error reply.
return function(url)
  local socket, receive, parts = connect("redis", url or servers.redis_url())
  receive()
  local function call(...)
    socket:send { ... }
    local kind, value = receive()
    if kind == "error" then
      error(("%s: %s"):format(..., value), 2)
    end
    return value
  end
  if parts.password then
    call("AUTH", parts.user ~= "" and parts.user or "default", parts.password)
  end
  if parts.path:find "%d" then
    call("SELECT", parts.path:match "%d+")
  end
  return call
end
