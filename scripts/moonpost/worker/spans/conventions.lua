-- The name, kind and attributes of each sort of span, by OpenTelemetry's semantic conventions.
--
-- This file decides what leaves the process. Bodies, headers, keys, addresses, SQL values and the texts of errors never
-- do. Nor do a URL's path and query, which often hold a credential.

local Envelope = require "moonpost.message.envelope"
local statement = require "moonpost.clients.sql.statement"

local INTERNAL, CLIENT, PRODUCER, CONSUMER = 1, 3, 4, 5
local DATABASES = { postgres = "postgresql", mysql = "mysql" }
local METHODS = " CONNECT DELETE GET HEAD OPTIONS PATCH POST PUT QUERY TRACE "
local MAX_QUERY = 2000

local conventions = {}

---@param ... string
---@return string name Those that are not empty, with colons between.
local function destination(...)
  local parts = {}
  for _, part in ipairs { ... } do
    parts[#parts + 1] = part ~= "" and part or nil
  end
  return parts[1] and table.concat(parts, ":") or "amq.default"
end

---@param address string With a colon and a port, unless that is the default.
---@param default? integer
---@return string host
---@return integer|false port
local function server(address, default)
  local host, port = address:match "^(.*):(%d+)$"
  return (host or address):match "^%[?(.-)%]?$", math.tointeger(tonumber(port) or default) or false
end

-- stylua: ignore start

---@param envelope moonpost.Envelope
---@param release string
function conventions.send(envelope, release)
  local name, reply = destination(envelope.exchange, envelope.routing_key), envelope.route == Envelope.REPLY
  return reply and "send" or "send " .. name, PRODUCER, {
    "messaging.system", "rabbitmq",
    "messaging.operation.name", "send",
    "messaging.operation.type", "send",
    "messaging.destination.name", name,
    "messaging.destination.anonymous", reply,
    "messaging.rabbitmq.destination.routing_key", envelope.routing_key ~= "" and envelope.routing_key,
    "moonpost.route", envelope.route,
    "moonpost.release", release,
  }
end

---The queue stands in the name, since routing keys can be countless.
---@param spec moonpost.ConsumerSpec
---@param routing_key string Empty for a batch.
---@param release string
function conventions.process(spec, routing_key, release)
  local name = destination(spec.exchange or "", routing_key ~= spec.queue and routing_key or "", spec.queue)
  return "process " .. spec.queue, CONSUMER, {
    "messaging.system", "rabbitmq",
    "messaging.operation.name", "process",
    "messaging.operation.type", "process",
    "messaging.destination.name", name,
    "messaging.destination.template", spec.queue,
    "messaging.rabbitmq.destination.routing_key", routing_key ~= "" and routing_key,
    "moonpost.consumer", spec.name,
    "moonpost.release", release,
  }
end

---@param name string
function conventions.step(name)
  return "step " .. name, INTERNAL, { "moonpost.step", name }
end

---@param call moonpost.HttpRequest
function conventions.http(call)
  local scheme, address = call.origin:match "^(%a+)://(.*)$"
  local host, port = server(address, scheme == "https" and 443 or 80)
  local known = METHODS:find(" " .. call.method .. " ", 1, true)
  return known and call.method or "HTTP", CLIENT, {
    "http.request.method", known and call.method or "_OTHER",
    "http.request.method_original", not known and call.method,
    "server.address", host,
    "server.port", port,
    "url.full", call.origin .. (#call.url > #call.origin + 1 and "/REDACTED" or "/"),
  }
end

---@param target moonpost.SqlTarget
---@param written string
function conventions.sql(target, written)
  local outline, place = statement.outline(target.dialect, written, MAX_QUERY), target.servers[target.last_server or 1]
  local operation, database = outline:upper():match "^[%s(]*(%a+)", target.settings.dbname
  return (operation or DATABASES[target.dialect]) .. (database and " " .. database or ""), CLIENT, {
    "db.system.name", DATABASES[target.dialect],
    "db.namespace", database or false,
    "db.operation.name", operation or false,
    "db.query.text", outline,
    "server.address", place.host or false,
    "server.port", math.tointeger(tonumber(place.port)) or false,
  }
end

---@param address string
function conventions.mail(address)
  local host, port = server(address)
  return "send mail", CLIENT, { "network.protocol.name", "smtp", "server.address", host, "server.port", port }
end

---@param command string Its first word. One with more than a name in it is a slip, and may hold a value.
function conventions.redis(command)
  local operation = command:match "^[%u_.]+$" or false
  return operation or "redis", CLIENT, { "db.system.name", "redis", "db.operation.name", operation }
end

-- stylua: ignore end

return conventions
