-- Waiting on a bare socket of the host, for the specs' own clients, which share no code with those under test.

local Condition = require "moonpost.async.condition"
local host = require "moonpost.host"
local native = require "moonpost.native"
local scope = require "spec.support.scope"
local task = require "moonpost.async.task"

local REPLY_SECONDS = 30

-- Returns the socket, a function that waits for its next event, and the parts of the URL.
return function(protocol, url)
  local loop, news, parts = task.current().loop, Condition.new(), assert(native.parse_url(url))
  local id = loop:watch(function()
    news:notify_all()
  end)
  local socket = host[protocol].connect(id, { host = parts.host, port = parts.port })
  scope.cleanup(function()
    socket:close()
    loop:unwatch(id)
  end)
  local function receive()
    local event
    local arrived = news:await(function()
      event = table.pack(socket:next())
      return event[1]
    end, REPLY_SECONDS)
    if not arrived or event[1] == "closed" then
      error(("the spec's %s connection failed: %s"):format(protocol, event[2] or "no reply"), 0)
    end
    return table.unpack(event, 1, event.n)
  end
  return socket, receive, parts
end
