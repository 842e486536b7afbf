-- A link to a server on loopback that a spec can break. Each call returns once it has taken effect.

local Process = require "spec.support.process"
local native = require "moonpost.native"
local redis = require "spec.support.redis"

local SCRIPT = "spec/support/proxy.py"

local Proxy = {}
Proxy.__index = Proxy

-- The proxy's `url` is the server's, with its own `port`.
function Proxy.start(url)
  local target = assert(native.parse_url(url)).port
  local port, control = Process.start({ "python3", "-I", SCRIPT, tostring(target) }):await "listening (%d+) (%d+)\n"
  return setmetatable({
    port = tonumber(port),
    url = url:gsub(":" .. target .. "%f[%D]", ":" .. port),
    order = redis("redis://127.0.0.1:" .. control),
  }, Proxy)
end

-- Closes every link, and each new one at once.
function Proxy:cut()
  self.order "cut"
end

-- Holds bytes back and closes nothing. `direction` is "up" (to the server), "down" or "both", the default; `after`
-- lets that many more bytes pass first.
function Proxy:silence(direction, after)
  self.order("silence", direction or "both", after or 0)
end

-- Slows each link down to this many bytes a second.
function Proxy:throttle(rate)
  self.order("throttle", "both", rate)
end

-- Takes new links again, and passes on what was held back, unless a cut has dropped it.
function Proxy:restore()
  self.order "restore"
end

-- How many bytes it has read and is holding back.
function Proxy:held(direction)
  return self.order("held", direction or "both")
end

function Proxy:links()
  return self.order "links"
end

-- How many links there have ever been.
function Proxy:accepted()
  return self.order "accepted"
end

return Proxy.start
