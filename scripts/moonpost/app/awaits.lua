-- A consumer's `awaits`. Its events are read by a consumer that is made here, and is named after it. So the topology,
-- `status`, the failed store and a pause know that queue as they know any other.

local bindings = require "moonpost.app.bindings"
local keys = require "moonpost.app.keys"
local schema = require "moonpost.app.schema"
local text = require "moonpost.text"

local PREFETCH = 1024

local awaits = {}

---Only the replay of an event gets this far, and it has been kept by then.
local function already_kept() end

---@param spec moonpost.AppSpec
---@param name string
---@return moonpost.ConsumerSpec
local function reader_for(spec, name)
  local owner, path = spec.consumers[name], schema.path(schema.path("consumers", name), "awaits")
  local given = { handler = already_kept, retry = {}, prefetch = PREFETCH, queue_type = owner.queue_type }
  local reader = keys({ name = spec.name, consumers = { events = given } }, "").consumers.events
  reader.events_of, reader.events, reader.bindings, reader.trace = name, {}, {}, owner.trace
  if owner.batch then
    schema.refuse(path, "a batch handler cannot wait (remove `batch` or `awaits`)")
  end
  for _, event in ipairs(text.keys(owner.awaits)) do
    local await = owner.awaits[event]
    await.name, await.bindings, reader.events[#reader.events + 1] = event, bindings.add({}, await), await
    if not await.bind[1] then
      schema.refuse(schema.path(path, event) .. ".bind", 'must not be empty (try "payment.confirmed")')
    end
    bindings.add(reader.bindings, await)
  end
  return reader
end

---@param spec moonpost.AppSpec
function awaits.add_readers(spec)
  for _, name in ipairs(text.keys(spec.consumers)) do
    local owner = spec.consumers[name]
    owner.awaits = owner.awaits and next(owner.awaits) and owner.awaits or nil
    if owner.awaits and spec.consumers[name .. ".events"] then
      local path = schema.path("consumers", name .. ".events")
      schema.refuse(path, "this name is needed for the `awaits` of %s (choose another)", name)
    end
    spec.consumers[name .. ".events"] = owner.awaits and reader_for(spec, name) or spec.consumers[name .. ".events"]
  end
end

---@param app moonpost.AppSpec
---@param reader moonpost.ConsumerSpec
---@param delivery moonpost.Delivery A replay has lost its exchange, so only its routing key counts.
---@return moonpost.AwaitSpec[] found Those that an event is bound to.
function awaits.bound(app, reader, delivery)
  local found = {}
  for _, await in ipairs(reader.events) do
    local exchange = delivery.exchange == "" and await.exchange or delivery.exchange
    found[#found + 1] = bindings.reach(app, await.bindings, exchange, delivery.routing_key) and await or nil
  end
  return found
end

return awaits
