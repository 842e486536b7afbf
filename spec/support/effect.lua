-- Runs a call of `moonpost.http` or `moonpost.mail` as a handler would, under a worker that has no other servers.

local guard = require "moonpost.app.guard"
local native = require "moonpost.native"
local task = require "moonpost.async.task"

-- Returns the result or nil, what was raised, and the scope. `settings` are named without "MOONPOST_".
return function(fn, scope, settings)
  scope = scope or {}
  local loop = task.current().loop
  scope.worker = {
    host = loop.host,
    loop = loop,
    setting = function(_, name)
      return settings and settings[name]
    end,
    uuid = function()
      return native.hex(loop.host.random(16))
    end,
    service = function(self, name)
      return require("moonpost.clients." .. name).open(self)
    end,
  }
  local ok, result = guard.call(scope, fn)
  return ok and result or nil, not ok and result.value or nil, scope
end
