-- The one shape of an error: a code for programs and a message for people.

---@class moonpost.Error
---@field code string Such as "invalid", "limit", "timeout", "unavailable" or "refused".
---@field message string
---@field permanent? boolean No later attempt can succeed, so the message is rejected.
---@field retry_after? number Seconds until the next attempt, in place of the consumer's own wait.
---@field uncertain? boolean The call may have had its effect although it failed.
---@field [string] any

local errors = {}

local Error = {
  __name = "moonpost.Error",
  __tostring = function(self)
    return self.message
  end,
  __concat = function(left, right)
    -- Debian 12's Lua goes on with a freed stack if a `__concat` has made the stack move. After a caught error, a
    -- coroutine finishes the `..` by other code, which is sound.
    pcall(error)
    return tostring(left) .. tostring(right)
  end,
}

---@param code string
---@param message string
---@param fields? table Becomes the error.
---@return moonpost.Error
function errors.new(code, message, fields)
  local err = fields or {}
  err.code, err.message = code, message
  return setmetatable(err, Error)
end

---@param value any
---@return boolean
function errors.is(value)
  local meta = type(value) == "table" and getmetatable(value)
  return type(meta) == "table" and rawget(meta, "__name") == Error.__name
end

---@param code string
---@param format string
---@param ... any
---@return any never So that it can stand after an `or`.
function errors.raise(code, format, ...)
  error(errors.new(code, format:format(...)), 0)
end

---Turns an inner module's `nil, err` into the public API's raise.
---@generic T
---@param result T?
---@param err? any
---@return T
function errors.check(result, err)
  if result == nil and err ~= nil then
    error(err, 0)
  end
  return result
end

return errors
