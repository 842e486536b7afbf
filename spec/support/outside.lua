-- The outside world of a handler: real HTTP and SMTP servers on loopback. Their scripts say how to steer them.

local Process = require "spec.support.process"
local certificates = require "spec.support.certificates"
local json = require("moonpost.native").json

-- Debian installs aiosmtpd for its own Python only.
local PYTHON = "/usr/bin/python3"

local Server = {}
Server.__index = Server

local function start(scheme, script, ...)
  local process = Process.start { PYTHON, "-I", "spec/support/" .. script, ... }
  local address = "127.0.0.1:" .. process:await "listening (%d+)\n"
  return setmetatable({ process = process, address = address, url = scheme .. "://" .. address }, Server)
end

-- What it has received so far, oldest first. For HTTP, `path` picks the requests whose target begins with it.
function Server:received(path)
  local list = {}
  for line in self.process:output():gmatch "([^\n]+)\n" do
    local item = assert(json.decode(line))
    if not item.hung_up and (not path or item.target:sub(1, #path) == path) then
      list[#list + 1] = item
    end
  end
  return list
end

function Server:last()
  return table.remove(self:received())
end

local outside = {}

-- `tls` names one of the test certificates; with `mutual`, a client needs one too.
function outside.http(tls, mutual)
  if not tls then
    return start("http", "http_server.py")
  end
  local own = certificates()[tls]
  return start("https", "http_server.py", own.cert, own.key, mutual and own.ca or nil)
end

function outside.http2()
  return start("https", "http2_server.py", certificates().server.cert, certificates().server.key)
end

function outside.smtp(options)
  options = options or {}
  if options.tls then
    options.cert, options.key = certificates().server.cert, certificates().server.key
  end
  return start(options.tls == "smtps" and "smtps" or "smtp", "smtp_server.py", (json.encode(options)))
end

return outside
