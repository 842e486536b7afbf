-- Finds the identities under which an app's consumers could know a message id.

local app = require "moonpost.app"
local identity = require "moonpost.message.identity"
local text = require "moonpost.text"

---An identity is a digest of routing key and id, so each key that could have brought the message is tried.
---@param spec moonpost.AppSpec
---@param records moonpost.FailureRecord[]
---@param given? string
---@return table<string, table<string, true>> keys By consumer.
local function routing_keys(spec, records, given)
  local keys = {}
  for name, consumer in pairs(spec.consumers) do
    keys[name] = { [given or consumer.queue] = true }
    for _, binding in ipairs(consumer.bindings) do
      keys[name][binding.pattern] = not binding.pattern:find "[*#]" or nil
    end
  end
  for _, route in pairs(spec.routes) do
    for _, consumer in ipairs(app.audience(spec, route)) do
      keys[consumer.name][route.routing_key] = true
    end
  end
  for _, record in ipairs(records) do
    if keys[record.consumer] then
      keys[record.consumer][record.routing_key or ""] = true
    end
  end
  return keys
end

---@param spec moonpost.AppSpec
---@param id string
---@param records moonpost.FailureRecord[] Those of this id, whose routing keys are tried too.
---@param given? string Another routing key to try, or a CloudEvent's source.
---@return { consumer: string, routing_key: string?, digest: string }[] candidates Without a key where `id` names it.
return function(spec, id, records, given)
  local keys, candidates = routing_keys(spec, records, given), {}
  for _, name in ipairs(text.keys(keys)) do
    local consumer = spec.consumers[name]
    local source = consumer.id_from_envelope and consumer.envelope == "cloudevents" and given or nil
    for _, key in ipairs(consumer.id and { false } or text.keys(keys[name])) do
      local digest = key and identity.of(key, id) or identity.named(id, source)
      candidates[#candidates + 1] = { consumer = name, routing_key = key or nil, digest = digest }
    end
  end
  return candidates
end
