-- The `validate` functions of routes and consumers, and the `id` function that an `envelope` stands for.

local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local frameworks = require "moonpost.message.frameworks"
local guard = require "moonpost.app.guard"

local ROUTE_SECONDS = 5

local validation = {}

---Words for what `validate` or `decode` raised or returned. Trouble that is not the data's, such as a server that is
---away or a lack of memory, is raised again, so that it is judged like any other.
---@param cause any
---@param default string
---@return string
function validation.reason(cause, default)
  if cause == "not enough memory" or (errors.is(cause) and cause.code ~= "invalid") then
    error(cause, 0)
  end
  return cause == nil and default or faults.describe(cause)
end

---An explicit nil refuses, so that `return data.total and data.total > 0` does not let a missing total through.
---@param ok boolean
---@param ... any What `validate` returned, or raised.
---@return string? refusal
local function verdict(ok, ...)
  local first, second = ...
  if ok and (first or select("#", ...) == 0) then
    return nil
  end
  return validation.reason(not ok and first or second, "the data is not valid")
end

---@param validate function
---@param data any
---@return string? refusal
function validation.refusal(validate, data)
  return verdict(pcall(validate, data))
end

---@param consumer moonpost.ConsumerSpec
local function check_before_handler(consumer)
  local handler, validate = consumer.handler, consumer.validate --[[@as function]]
  consumer.given_handler = handler
  local function is_valid(msg)
    local refusal = validation.refusal(validate, msg.data)
    if refusal then
      msg:reject(refusal) -- It returns only in a batch.
    end
    return not refusal
  end
  function consumer.handler(given)
    if not consumer.batch then
      is_valid(given)
      return handler(given)
    end
    local valid = setmetatable({}, getmetatable(given))
    for _, msg in ipairs(given) do
      valid[#valid + 1] = is_valid(msg) and msg or nil
    end
    if valid[1] then
      return handler(valid)
    end
  end
end

---Sends also come from commands, HTTP requests and message tables, where no guard is around them.
---@param generation moonpost.Generation
---@param validate function
---@return fun(data: any): string?
local function guarded(generation, validate)
  local function ask(data)
    return validation.refusal(validate, data)
  end
  return function(data)
    local ok, result = guard.call(generation:scope(ROUTE_SECONDS), ask, data)
    if not ok and errors.is(result.value) and result.value.code == "unavailable" then
      error(result.value, 0)
    end
    return not ok and "its `validate` failed: " .. result.text or result
  end
end

---@param framework moonpost.Framework
---@return fun(msg: moonpost.Message): string
local function id_function(framework)
  return function(msg)
    local envelope = msg.envelope --[[@as table]]
    local id, source = envelope[framework.id], envelope[framework.source]
    if
      not (type(id) == "string" or math.type(id) == "integer")
      or id == ""
      or (framework.source and type(source) ~= "string")
    then
      errors.raise("rejected", "rejected: %s", framework.lack)
    end
    guard.scope().attempt.delivery.source = source
    return id
  end
end

---@param generation moonpost.Generation One that has just been loaded.
function validation.install(generation)
  for _, route in pairs(generation.app.routes) do
    route.refusal = route.validate and guarded(generation, route.validate)
  end
  for _, consumer in pairs(generation.app.consumers) do
    consumer.reads = (consumer.decode or consumer.envelope or consumer.numbers) ~= nil
    if consumer.validate then
      check_before_handler(consumer)
    end
    if consumer.envelope and not consumer.id then
      consumer.id, consumer.id_from_envelope = id_function(frameworks[consumer.envelope]), true
    end
  end
end

return validation
