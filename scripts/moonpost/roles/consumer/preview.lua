-- Shows a message to the functions of a consumer that only look at it, without a queue, a claim or its handler.

local Headers = require "moonpost.message.headers"
local Message = require "moonpost.roles.consumer.message"
local faults = require "moonpost.app.faults"
local identity = require "moonpost.message.identity"
local outgoing = require "moonpost.message.outgoing"

local preview = {}

---@class moonpost.Previewed
---@field id? string
---@field routing_key string
---@field properties string Encoded.
---@field body string

---Calls `fn(msg)` under the guard. The `msg` can be read, and can stage nothing. May wait.
---@param generation moonpost.Generation
---@param delivery moonpost.Delivery From `preview.delivery`.
---@param fn fun(msg: moonpost.Message): any, any
---@return any result
---@return string? reason If it failed.
function preview.ask(generation, delivery, fn)
  local spec = generation.app.consumers[delivery.consumer]
  local scope = generation:scope(spec.timeout) --[[@as table]]
  scope.attempt, scope.consumer, scope.delivery, scope.number, scope.ended = scope, { spec = spec }, delivery, 1, true
  local ok, result, err = generation:call(scope, fn, Message.new(scope))
  local fault = faults.outcome(ok, result, err)
  if fault then
    return nil, fault.text
  end
  return result
end

---The message as the consumer would know it, with the identity that its `id` function gives. May wait.
---@param generation moonpost.Generation
---@param spec moonpost.ConsumerSpec
---@param message moonpost.Previewed
---@return moonpost.Delivery delivery It has a `defect` if no handler could be given it.
function preview.delivery(generation, spec, message)
  local delivery = { exchange = "preview", consumer = spec.name } ---@type any
  delivery.routing_key, delivery.properties, delivery.body = message.routing_key, message.properties, message.body
  Headers.read(delivery, generation.app.limits.nesting)
  delivery.id = message.id or delivery.id
  delivery.digest = delivery.id and identity.of(delivery.routing_key, delivery.id)
  if spec.id and not delivery.defect then
    local name, reason = preview.ask(generation, delivery, function(msg)
      local given, err = spec.id(msg)
      return given == nil and err ~= nil and error(err, 0) or outgoing.id(generation.app, given)
    end)
    delivery.defect = reason and (spec.id_from_envelope and "" or "the consumer's `id` function failed: ") .. reason
    delivery.name, delivery.digest = name, name and identity.named(name, delivery.source) or delivery.digest
  end
  return delivery
end

return preview
