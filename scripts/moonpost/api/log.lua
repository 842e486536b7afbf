-- `moonpost.log`. A line written while a message is handled names the message, its consumer and its trace.

local guard = require "moonpost.app.guard"
local trace_context = require "moonpost.trace_context"

---@param level "debug"|"info"|"warn"|"error"
---@return fun(message: any, fields?: table<string, any>)
local function writer(level)
  return function(message, fields)
    local scope, all = guard.scope(), {}
    local attempt = scope.attempt
    all.trace_id = trace_context.id(scope.traceparent)
    if attempt then
      all.id, all.consumer =
        not attempt.list and (attempt.delivery.name or attempt.delivery.id) or nil, attempt.delivery.consumer
    end
    for key, value in pairs(type(fields) == "table" and fields or { detail = fields }) do
      all[key] = value
    end
    scope.worker.log:write(level, message, all)
  end
end

return { debug = writer "debug", info = writer "info", warn = writer "warn", error = writer "error" }
