-- Runs code that uses `moonpost.sql` as a handler would, without the rest of a worker.

local client = require "moonpost.clients.sql"
local eventually = require "spec.support.eventually"
local guard = require "moonpost.app.guard"
local host = require "moonpost.host"
local scope = require "spec.support.scope"
local task = require "moonpost.async.task"

local User = {}
User.__index = User

function User:setting()
  return self.url
end

function User:service()
  self.pool = self.pool or client.open(self)
  return self.pool
end

-- Gives the outcome: `value` or `err`, and the `scope`.
function User:try(fn, timeout)
  local outcome = { scope = { worker = self, generation = { app = {} }, timeout = timeout } }
  local ok, first = guard.call(outcome.scope, fn)
  if ok then
    outcome.value = first
  else
    outcome.err = first.value
  end
  return outcome
end

function User:run(fn)
  local outcome = self:try(fn)
  return outcome.err and error(tostring(outcome.err), 2) or outcome.value
end

function User:fails(fn, timeout)
  return self:try(fn, timeout).err or error("it did not fail", 2)
end

-- Runs it in a task of its own. Gives a function that waits for the outcome.
function User:start(fn, timeout)
  local outcome
  self.loop:spawn(function()
    outcome = self:try(fn, timeout)
  end)
  return function()
    return eventually(function()
      return outcome
    end, "a task to end")
  end
end

return function(url)
  local self = setmetatable({ url = url, host = host, loop = task.current().loop }, User)
  scope.cleanup(function()
    return self.pool and self.pool:close()
  end)
  return self
end
