-- What HTTP calls and mails share: checked options, and a wait that notes when it leaves an effect in doubt.

local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local DEFAULT_TIMEOUT = 20

local effect = {}

---Raises for a key or a type that is not listed. It never shows a value, which may be a secret.
---@param name string What the message calls the table.
---@param options any
---@param types table<string, string> For each key, the types that it takes, as in "string or table"; or "any".
function effect.check(name, options, types)
  if type(options) ~= "table" then
    errors.raise("invalid", "%s must be a table, not a %s", name, type(options))
  end
  for key, value in pairs(options) do
    local wanted = types[key]
    if not wanted then
      errors.raise("invalid", "%s: unknown key %s (%s)", name, text.quote(key), text.suggest(key, types))
    elseif wanted ~= "any" and not wanted:find(type(value), 1, true) then
      errors.raise("invalid", "%s: %s must be a %s, not a %s", name, key, wanted, type(value))
    end
  end
end

---@param name string
---@param timeout any
---@return number seconds
function effect.timeout(name, timeout)
  if timeout == nil then
    return DEFAULT_TIMEOUT
  end
  local seconds, reason = duration.parse(timeout)
  if not seconds or seconds == 0 then
    errors.raise("invalid", "%s: timeout: %s", name, reason or "it must be longer than zero")
  end
  return seconds --[[@as number]]
end

---Notes an effect that has happened. Should its step still fail, running it again would repeat the effect.
---@param scope moonpost.Scope
function effect.happened(scope)
  scope.uncertain = true
end

---For a call that could not even connect: if the process is out of descriptors, that is not the attempt's fault.
---@param scope moonpost.Scope
---@return string? cause
function effect.excuse_shortage(scope)
  local system = scope.worker.host.system
  if not system then
    return nil
  end
  local limit, free = system.descriptors()
  if not free and scope.attempt then
    scope.attempt.outage = true
  end
  return not free and ("all %d file descriptors are in use (raise `ulimit -n`)"):format(limit) or nil
end

---Starts the span of an outside call, if its scope's trace is sampled. Hold it in a to-be-closed variable.
---@param scope moonpost.Scope?
---@param kind "http"|"sql"|"mail"|"redis"
---@param ... any What worker/spans/conventions.lua describes that kind from.
---@return moonpost.Span|false|nil
function effect.span(scope, kind, ...)
  local tracer = scope and scope.traceparent and scope.worker.tracer
  return tracer and tracer:call(scope --[[@as moonpost.Scope]], kind, ...)
end

---One operation of a binding. Hold it in a to-be-closed variable, so that it is cancelled when its caller is stopped.
---@class moonpost.Effect
---@field id integer For the binding.
---@field operation? moonpost.Closable
---@field private scope moonpost.Scope
---@field private in_doubt? fun(operation: any): boolean
local Effect = {}
Effect.__index = Effect

---@param scope moonpost.Scope
---@param in_doubt fun(operation: any): boolean Whether a closed operation may have had its effect.
---@return moonpost.Effect
function effect.new(scope, in_doubt)
  task.waitable()
  local self = setmetatable({ scope = scope, in_doubt = in_doubt }, Effect)
  self.id = scope.worker.loop:watch(function()
    task.wake(self, true)
  end)
  return self
end

---@param operation moonpost.Closable
---@param seconds number
---@return boolean finished False if the time ran out.
function Effect:wait(operation, seconds)
  self.operation = operation
  local finished = task.wait(self, math.max(0, seconds))
  self.in_doubt = nil
  return finished == true
end

function Effect:__close()
  self.scope.worker.loop:unwatch(self.id)
  if self.operation then
    self.operation:close()
    if self.in_doubt and self.in_doubt(self.operation) then
      self.scope.uncertain = true
    end
  end
end

return effect
