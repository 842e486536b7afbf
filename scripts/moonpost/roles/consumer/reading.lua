-- Gives a `msg` its data in the way that its consumer asks for: `decode` in place of JSON, and an `envelope`.

local content = require "moonpost.message.body"
local errors = require "moonpost.errors"
local faults = require "moonpost.app.faults"
local frameworks = require "moonpost.message.frameworks"
local guard = require "moonpost.app.guard"
local validation = require "moonpost.app.validation"

---@class moonpost.Attempt
---@field wrapped? moonpost.Wrapped
---@field decoding? boolean Its consumer's `decode` function runs.

local reading = {}

---Rejects the message, even under `pcall`.
---@param attempt moonpost.Attempt
---@param reason string
---@return any never
function reading.reject(attempt, reason)
  local err = errors.new("rejected", "rejected: " .. reason, { permanent = true })
  if attempt.batch then
    attempt.verdict = attempt.verdict or faults.at(coroutine.running(), err)
  elseif attempt.task then
    guard.stop(attempt, err)
    guard.stop(guard.scope(), err)
  end
  error(err, 0)
end

---@param attempt moonpost.Attempt
---@param value any
---@param reason? string
---@return any value
local function sound(attempt, value, reason)
  return reason and reading.reject(attempt, reason) or value
end

---@param attempt moonpost.Attempt
---@return moonpost.ConsumerSpec spec As it stood when the attempt began.
local function spec_of(attempt)
  return attempt.generation.app.consumers[attempt.delivery.consumer]
end

---@param attempt moonpost.Attempt
---@return string
function reading.content(_, attempt)
  local delivery = attempt.delivery
  return sound(attempt, content.unpack(delivery.body, delivery.properties, attempt.generation.app.limits))
end

---@param msg moonpost.Message
---@param attempt moonpost.Attempt
---@return any document
local function decoded(msg, attempt)
  local spec, delivery = spec_of(attempt), attempt.delivery
  if not spec.decode then
    local limits = attempt.generation.app.limits
    return sound(attempt, content.decode(delivery.body, delivery.properties, limits, spec.numbers == "exact"))
  elseif attempt.decoding then
    reading.reject(attempt, "`decode` read msg.data, which it is to make (read msg.content or msg.body)")
  end
  attempt.decoding = true
  local ok, data, reason = pcall(spec.decode, msg)
  attempt.decoding = nil
  if not ok or data == nil then
    reading.reject(attempt, "`decode` failed: " .. validation.reason(not ok and data or reason, "it returned nil"))
  end
  return data
end

---@param msg moonpost.Message
---@param attempt moonpost.Attempt
---@return moonpost.Wrapped
local function wrapped(msg, attempt)
  local document
  attempt.wrapped = attempt.wrapped
    or {
      properties = msg.properties,
      encoded = attempt.delivery.properties,
      custom = spec_of(attempt).decode ~= nil,
      content = function()
        return msg.content
      end,
      document = function()
        if document == nil then
          document = decoded(msg, attempt)
        end
        return document
      end,
    }
  return attempt.wrapped
end

---@param msg moonpost.Message
---@param attempt moonpost.Attempt
---@return table? envelope
function reading.envelope(msg, attempt)
  local framework = frameworks[spec_of(attempt).envelope]
  return framework and framework.envelope(wrapped(msg, attempt))
end

---@param msg moonpost.Message
---@param attempt moonpost.Attempt
---@return any data
function reading.data(msg, attempt)
  local framework = frameworks[spec_of(attempt).envelope]
  if not framework then
    return decoded(msg, attempt)
  end
  return sound(attempt, framework.data(wrapped(msg, attempt), msg.envelope))
end

return reading
