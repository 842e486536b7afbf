-- Where other frameworks put a message's id and its payload, for a consumer's `envelope`.

local labels = require "moonpost.message.labels"
local native = require "moonpost.native"

---What a framework's reader may look at.
---@class moonpost.Wrapped
---@field properties moonpost.Properties With `headers`.
---@field encoded string The properties as they came.
---@field document fun(): any The whole body, decoded. It raises if that fails.
---@field content fun(): string
---@field custom boolean The consumer has a `decode` function.

---@class moonpost.Framework
---@field lack string Why a message without an id is rejected.
---@field envelope fun(message: moonpost.Wrapped): table What the framework says about the payload.
---@field id string The envelope's field that has the id.
---@field source? string The field that says within what the id is unique.
---@field data fun(message: moonpost.Wrapped, envelope: table): any, string?

---@param value any
---@return table
local function fields_of(value)
  return type(value) == "table" and value or {}
end

---@param headers table<string, any>
---@param ... string Patterns that capture what follows a prefix.
---@return table<string, any>
local function prefixed(headers, ...)
  local found = {}
  for _, pattern in ipairs { ... } do
    for name, value in pairs(headers) do
      local rest = name:match(pattern)
      if rest then
        found[rest] = value
      end
    end
  end
  return found
end

---@param properties moonpost.Properties
---@return table<string, any>? attributes Nil in structured mode, where the body has them.
local function event_headers(properties)
  local attributes = prefixed(properties.headers or {}, "^ce[_-](.+)", "^cloud[Ee]vents[_:](.+)")
  local structured = (properties.content_type or ""):lower():find "^application/cloudevents"
  return not structured and attributes.id ~= nil and attributes or nil
end

---@type table<string, moonpost.Framework>
local frameworks = {}

-- Protocol 2 has the task in the headers, and `[args, kwargs, more]` in the body. Protocol 1 has it all in the body.
frameworks.celery = {
  lack = "it is no Celery task, which has an `id` in its headers or its body",
  id = "id",
  envelope = function(message)
    local headers = message.properties.headers or {}
    return headers.task and headers or fields_of(message.document())
  end,
  data = function(message, envelope)
    local args, kwargs = envelope.args or {}, envelope.kwargs or {}
    if (message.properties.headers or {}).task then
      args, kwargs = table.unpack(fields_of(message.document()), 1, 2)
    end
    if type(args) ~= "table" or type(kwargs) ~= "table" then
      return nil, "the body does not hold a Celery task's arguments"
    end
    return { task = envelope.task, args = args, kwargs = kwargs }
  end,
}

frameworks.cloudevents = {
  lack = "it is no CloudEvent, which has an `id` and a `source` in its headers or its body",
  id = "id",
  source = "source",
  envelope = function(message)
    return event_headers(message.properties) or fields_of(message.document())
  end,
  data = function(message, event)
    if event_headers(message.properties) then
      local media_type = labels.read(message.encoded).media_type
      if message.content() == "" then
        return nil
      elseif media_type and not media_type:find "json$" and not message.custom then
        return message.content()
      end
      return message.document()
    elseif event.data_base64 == nil then
      return event.data
    end
    local bytes = type(event.data_base64) == "string" and native.crypto.unbase64(event.data_base64) or nil
    return bytes, not bytes and "the event's `data_base64` is not base64" or nil
  end,
}

frameworks.masstransit = {
  lack = "it is not in MassTransit's envelope, which has a `messageId`",
  id = "messageId",
  envelope = function(message)
    return fields_of(message.document())
  end,
  data = function(_, envelope)
    return envelope.message, envelope.message == nil and "MassTransit's envelope has no `message`" or nil
  end,
}

frameworks.nservicebus = {
  lack = "it is not from NServiceBus, which sets the header `NServiceBus.MessageId`",
  id = "MessageId",
  envelope = function(message)
    return prefixed(message.properties.headers or {}, "^NServiceBus%.(.+)")
  end,
  data = function(message)
    return message.document()
  end,
}

return frameworks
