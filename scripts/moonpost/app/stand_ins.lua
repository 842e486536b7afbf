-- Lets an app load although a handler's module does not, for commands that never call a handler.

local stand_ins = {}

---@param made table<function, true> Gets a function for each module that app.lua itself required in vain.
---@return fun(require: function): function
function stand_ins.wrapper(made)
  return function(require)
    local nested = false
    return function(name)
      if nested then
        return require(name)
      end
      nested = true
      local loaded, result = pcall(require, name)
      nested = false
      if loaded then
        return result
      end
      local function stand_in()
        error(result, 0)
      end
      made[stand_in] = true
      return stand_in
    end
  end
end

---A module that was used for anything else may have had a say in the app's settings.
---@param made table<function, true>
---@param app moonpost.AppSpec
---@return boolean
function stand_ins.are_handlers(made, app)
  local handlers = { [app.on_failed or false] = true, [app.on_recovered or false] = true }
  for _, specs in ipairs { app.consumers, app.timers } do
    for _, spec in pairs(specs) do
      handlers[spec.given_handler or spec.handler] = true
    end
  end
  for _, hook in pairs(app.webhooks) do
    handlers[hook.verify] = true
  end
  for stand_in in pairs(made) do
    if not handlers[stand_in] then
      return false
    end
  end
  return true
end

return stand_ins
