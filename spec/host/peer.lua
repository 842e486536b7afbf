-- Bare sockets whose every event a spec sees, and a server that says what the spec likes.

local Condition = require "moonpost.async.condition"
local host = require "moonpost.host"
local support = require "spec.support"
local task = require "moonpost.async.task"

local DEADLINE_SECONDS = 30

local peer = {}

-- Calls `make(id)` for an object of the host. Returns it, and `await(get)`, which asks again only when the id is ready.
function peer.watch(make)
  local loop, news, arrivals = task.current().loop, Condition.new(), 0
  local id = loop:watch(function()
    arrivals = arrivals + 1
    news:notify_all()
  end)
  local object = assert(make(id))
  support.cleanup(function()
    object:close()
    loop:unwatch(id)
  end)
  local function await(get)
    while true do
      local found, seen = { get(object, arrivals) }, arrivals
      if found[1] then
        return found
      end
      news:wait(DEADLINE_SECONDS)
      assert(arrivals > seen, "the id was never ready")
    end
  end
  return object, await
end

-- Returns the socket, and a function that gives its next event as a list.
function peer.connect(protocol, address)
  local socket, await = peer.watch(function(id)
    return host[protocol].connect(id, address)
  end)
  return socket, function()
    return await(socket.next)
  end
end

-- Returns the address of a server that sends these bytes. `ending` may be "close".
function peer.serve(bytes, ending, name)
  local file, address = support.write(support.folder() .. "/bytes", bytes), { host = name or "127.0.0.1" }
  local server = support.start { "python3", "-IS", "spec/host/serve.py", file, address.host, ending or "stay" }
  address.port = tonumber((server:await "listening (%d+)\n"))
  return address
end

return peer
