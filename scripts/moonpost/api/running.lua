-- Finds the worker for a call of the public API that needs the servers.

local errors = require "moonpost.errors"
local guard = require "moonpost.app.guard"
local task = require "moonpost.async.task"

---Raises unless the caller can wait and its app is loaded.
---@param what string
---@return moonpost.Scope
---@return moonpost.Worker
return function(what)
  local scope = guard.scope()
  if not scope.generation.app then
    errors.raise("invalid", "%s cannot be used while app.lua loads (call it in a handler, or in moonpost.spawn)", what)
  end
  task.waitable()
  return scope, scope.worker
end
