-- Gives deliveries their identity. One that no handler should see gets a defect, and is rejected when its turn comes.

local Headers = require "moonpost.message.headers"
local attempts = require "moonpost.roles.consumer.attempts"
local identity = require "moonpost.message.identity"
local outgoing = require "moonpost.message.outgoing"

---@class moonpost.Delivery
---@field consumer string
---@field id string
---@field name? string What the consumer's `id` function calls it.
---@field source? string Within what that name is unique, if its envelope says so.
---@field digest string Its identity.
---@field anonymous? boolean Its id was made up here, and is not yet in the message.
---@field pin? moonpost.Envelope The outbox record that keeps that id, in place of the broker's delivery.
---@field defect? string Why no handler can be given it.
---@field decoded? moonpost.Properties
---@field copied? boolean It is a copy of ours. `routing_key` is then the original one.
---@field round? integer Absent for round 0.
---@field replay_of? string The failure record that it was replayed from.
---@field receipt_to? string
---@field route? string
---@field traceparent? string
---@field key? string
---@field taken? moonpost.Taken Its place in its key's line, if it came from there and not from the broker.
---@field resumed? boolean It came from its workflow's record, and not from the broker.
---@field item? string Its mark, if it is an item of a gather.
---@field follow_up? boolean Its commit may have staged sends with a key.
---@field since number When it arrived.
---@field waits? integer How often it has found a live lease.
---@field alone? boolean It runs with nothing beside it.
---@field probe? boolean It tests whether an open breaker can close.
---@field token? string Its lease.
---@field spent? integer Its attempts before this one; absent if the ledger knows nothing of it.
---@field unsampled? boolean Its `traceparent` is known to say so.
---@field history? moonpost.ClaimState What its claim found, until a run takes that.
---@field workflow? moonpost.Workflow The record that it was resumed from.
---@field attempt? moonpost.Attempt The last one that began.
---@field staged? moonpost.Staged

local NO_ID = "the message has no id, and this consumer has `require_id` (have its sender set `message_id`)"

local identify = {}

---@param deliveries moonpost.Delivery[]
---@param spec moonpost.ConsumerSpec
---@param limits moonpost.Limits
---@param needs moonpost.ConsumerNeeds
function identify.read(deliveries, spec, limits, needs)
  local read, identity_of, now = Headers.read, identity.of, needs.loop.now()
  local consumer, nesting, most_body, most_id = spec.name, limits.nesting, limits.body, limits.id
  for index = 1, #deliveries do
    local delivery = deliveries[index]
    read(delivery, nesting)
    local id = delivery.id
    delivery.consumer, delivery.since = consumer, now
    if #delivery.body > most_body then
      delivery.defect = ("the body has %d bytes, and the limit is %d (limits.body)"):format(#delivery.body, most_body)
    elseif id and #id > most_id then
      delivery.defect = ("the id has %d bytes, and the limit is %d (limits.id)"):format(#id, most_id)
    end
    if delivery.decoded and (delivery.decoded.priority or 0) > 0 and spec.ignores_priority then
      needs.events:emit("prioritised", delivery)
    end
    if not id or #id > 255 then
      id = needs.origin.ids:uuid()
      delivery.id, delivery.anonymous = id, true
      if spec.require_id and not spec.id then
        delivery.defect = delivery.defect or NO_ID
      elseif not (spec.id or delivery.defect) then
        needs.events:emit("anonymous", delivery)
      end
    end
    delivery.digest = identity_of(delivery.routing_key, id)
  end
end

---Asks the consumer's `id` function, whose answer replaces the whole identity. May wait.
---@param consumer moonpost.ConsumerRole
---@param delivery moonpost.Delivery
---@return boolean settled False if the function failed through no fault of its own, and is to be asked again.
function identify.name(consumer, delivery)
  local app = consumer.generation.app
  if delivery.name or delivery.defect or not consumer.spec.id then
    return true
  end
  local name, failure = attempts.ask(consumer, delivery, consumer.spec.id)
  if failure and failure.kind == "free" then
    consumer.needs.events:emit("excused", delivery, failure)
    return false
  end
  local sound, result = pcall(outgoing.id, app, name)
  if failure or not sound then
    local cause = consumer.spec.id_from_envelope and "" or "the consumer's `id` function failed: "
    delivery.defect = cause .. (failure and failure.text or tostring(result))
  else
    delivery.name, delivery.digest = result, identity.named(result, delivery.source)
  end
  return true
end

---Asks a `key` function. May wait.
---@param consumer moonpost.ConsumerRole
---@param delivery moonpost.Delivery
---@param fn? function Without one, the key is the one that it was sent with.
---@return boolean settled As for `name`.
function identify.key(consumer, delivery, fn)
  local key, failure = delivery.key, nil
  if fn and not delivery.defect then
    key, failure = attempts.ask(consumer, delivery, fn)
  end
  if failure and failure.kind == "free" then
    consumer.needs.events:emit("excused", delivery, failure)
    return false
  end
  local sound, result = pcall(outgoing.key, key)
  if failure or (key ~= nil and not sound) then
    local source = fn and "the consumer's `key` function failed: " or "its key cannot be used: "
    delivery.defect = delivery.defect or source .. (failure and failure.text or tostring(result))
  end
  delivery.key = sound and not (fn and delivery.defect) and result or nil
  return true
end

return identify
