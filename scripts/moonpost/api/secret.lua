-- `moonpost.secret`: a value from the environment that the app cannot work without.

local errors = require "moonpost.errors"
local guard = require "moonpost.app.guard"

---Reads the variable `name`, or the file that `<name>_FILE` names. Call it at the top of a file: a missing secret then
---stops the start or the reload. Each reload reads the file again.
---@param name string
---@return string
return function(name)
  if type(name) ~= "string" or not name:find "^[%a_][%w_]*$" then
    errors.raise("invalid", 'moonpost.secret takes the name of a variable (try "PAYMENTS_SECRET")')
  end
  local scope = guard.scope()
  local worker, secrets = scope.worker, scope.generation.secrets
  if not secrets[name] then
    local ok, value = pcall(worker.variable, worker, name)
    if not (ok and value) and worker.options.without_secrets then
      value = worker:uuid()
    elseif not ok then
      error(value, 0)
    end
    secrets[name] = value
      or errors.raise("missing", "the secret %s is missing or empty (set %s, or %s_FILE)", name, name, name)
  end
  return secrets[name]
end
