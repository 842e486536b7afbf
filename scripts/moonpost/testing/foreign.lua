-- The other programs on a spec's broker: producers that know nothing of Moonpost, and the consumers of other apps.

local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local outgoing = require "moonpost.message.outgoing"
local schema = require "moonpost.app.schema"
local text = require "moonpost.text"

---It has no properties but those given.
---@class moonpost.testing.Foreign
---@field exchange? string
---@field routing_key? string
---@field queue? string In place of `exchange` and `routing_key`.
---@field body? string The exact bytes.
---@field data? any In place of `body`; it goes as JSON.
---@field id? string|integer Its `message_id`.
---@field key? string|integer Sent as the header `x-moonpost-key`.
---@field headers? table<string, any>
---@field properties? moonpost.Properties

local a_string, a_table = schema.of_type "string", schema.of_type "table"
local check = schema.record {
  exchange = { a_string },
  routing_key = { a_string },
  queue = { a_string },
  body = { a_string },
  data = {
    function(value, path)
      local body, reason = json.encode(value)
      return body or schema.refuse(path, "%s", reason)
    end,
  },
  id = {
    function(value, path)
      return a_string(math.type(value) == "integer" and tostring(value) or value, path)
    end,
  },
  key = { outgoing.key },
  headers = { a_table },
  properties = { a_table },
}

local foreign = {}

---@param given moonpost.testing.Foreign
---@param call string For errors.
---@return moonpost.testing.Foreign message Checked, with its `data` as JSON.
---@return moonpost.Properties
function foreign.read(given, call)
  local message, properties = check(given, call), {}
  if message.body and message.data then
    schema.refuse(call, "give only one of `body` and `data`")
  end
  for name, value in pairs(message.properties or {}) do
    properties[name] = value
  end
  properties.message_id, properties.headers = message.id or properties.message_id, message.headers or properties.headers
  if message.key then
    local headers = { ["x-moonpost-key"] = message.key }
    for name, value in pairs(properties.headers or {}) do
      headers[name] = value
    end
    properties.headers = headers
  end
  properties.content_type = properties.content_type or (message.data and "application/json")
  return message, properties
end

---@param broker moonpost.testing.Broker
---@param given moonpost.testing.Foreign
---@return string? id
function foreign.publish(broker, given)
  local message, properties = foreign.read(given, "t:publish")
  if not message.queue == not message.exchange or (message.queue and message.routing_key) then
    schema.refuse("t:publish", "give either `exchange` and `routing_key`, or `queue`")
  end
  local key = message.queue and broker:queue(message.queue).name or message.routing_key or ""
  local outcome = broker:publish(message.exchange or "", key, message.body or message.data or "", properties).outcome
  if outcome == "returned" then
    errors.raise(
      "refused",
      "t:publish: no queue is bound to %s on exchange %s",
      text.quote(key),
      text.quote(message.exchange)
    )
  elseif outcome == "nacked" then
    errors.raise("refused", "t:publish: the broker nacked the message")
  end
  return properties.message_id
end

---One app for each consumer of another app that a route expects; or a single one, if it expects none.
---@param app moonpost.AppSpec
---@param route moonpost.RouteSpec
---@return table[] apps
function foreign.apps(app, route)
  local apps = {}
  local function add(name, consumer_name)
    local consumer = { handler = function() end, queue = route.routing_key }
    if route.exchange ~= "" then
      consumer = { handler = consumer.handler, exchange = route.exchange, bind = route.routing_key }
    end
    local exchanges = { [route.exchange] = app.exchanges[route.exchange] }
    apps[#apps + 1] = { name = name, exchanges = exchanges, consumers = { [consumer_name] = consumer } }
  end
  for _, expected in ipairs(route.expect or {}) do
    if not text.starts(expected, app.name .. ".") then
      add(expected:match "^(.-)%.(.*)$")
    end
  end
  if not apps[1] then
    add("outside", "all")
  end
  return apps
end

return foreign
