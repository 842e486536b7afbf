-- Turns what a user sends into an envelope, and refuses what could not be delivered.

local Headers = require "moonpost.message.headers"
local content = require "moonpost.message.body"
local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local text = require "moonpost.text"
local trace_context = require "moonpost.trace_context"

local encode = native.json.encode
local LATEST = 1e11
local NONE, NO_PROPERTIES = {}, assert(Headers.encode("", "text/plain"))
local OPTIONS =
  { id = true, headers = true, delay = true, at = true, wait = true, properties = true, key = true, debounce = true }
local DEBOUNCE = { key = true, wait = true, max = true }
local MAX_KEY, LONGEST_BURST = 255, 365 * 86400
local PROPERTIES = {
  content_type = true,
  content_encoding = true,
  correlation_id = true,
  reply_to = true,
  priority = true,
  timestamp = true,
  type = true,
  app_id = true,
}

---Where a new message gets its id and its time from.
---@class moonpost.Origin
---@field ids moonpost.Ids
---@field host moonpost.Host
---@field tracer? moonpost.Tracer|false If spans are exported.

local outgoing = {}

---What a `resend` hook returns for an id whose transaction never committed.
outgoing.ROLLED_BACK = setmetatable({}, {
  __tostring = function()
    return "moonpost.ROLLED_BACK"
  end,
})
-- A look-up, since comparing would run the `__eq` of a user's table.
local NO_DATA = { [outgoing.ROLLED_BACK] = true }

---@param app moonpost.AppSpec
---@param name any
---@return moonpost.RouteSpec
function outgoing.route(app, name)
  local route = app.routes[name]
  if not route then
    errors.raise("invalid", "unknown route %s (%s)", text.quote(name), text.suggest(name, app.routes))
  end
  return route
end

---@param app moonpost.AppSpec
---@param value any A string, or a whole number.
---@return string
function outgoing.id(app, value)
  local whole = type(value) == "number" and (math.type(value) == "integer" or math.abs(value) < 2 ^ 53)
  local id = whole and math.tointeger(value) and ("%d"):format(value) or value
  if type(id) ~= "string" or id == "" then
    errors.raise("invalid", "%s is not an id (use a string that is not empty, or a whole number)", text.quote(value))
  elseif #id > app.limits.id then
    errors.raise("limit", "the id has %d bytes, and the limit is %d (limits.id)", #id, app.limits.id)
  end
  return id
end

---@param value any A string, or a whole number.
---@return string key
function outgoing.key(value)
  local key = type(value) == "number" and math.tointeger(value) and ("%d"):format(value) or value
  if type(key) ~= "string" or key == "" then
    errors.raise("invalid", "%s is not a key (use a string that is not empty, or a whole number)", text.quote(value))
  elseif #key > MAX_KEY then
    errors.raise("limit", "the key has %d bytes, and the limit is %d", #key, MAX_KEY)
  end
  return key
end

---@param app moonpost.AppSpec
---@param data any
---@return string body
---@return string content_type
function outgoing.body(app, data)
  local limits, body, content_type, reason = app.limits, data, "text/plain", nil
  if data == nil or NO_DATA[data] then
    errors.raise("invalid", "there is no data to send (give a table, or a string)")
  elseif type(data) ~= "string" then
    content_type, body, reason = "application/json", encode(data, limits.nesting)
  elseif #data <= limits.body and not utf8.len(data) then
    content_type = "application/octet-stream"
  end
  if not body then
    errors.raise("invalid", "the data cannot be sent as JSON: %s", reason)
  elseif #body > limits.body then
    errors.raise("limit", "the body has %d bytes, and the limit is %d (limits.body)", #body, limits.body)
  end
  return body, content_type
end

---@param given any
---@param known table<string, true>
---@param what string
local function check_keys(given, known, what)
  if type(given) ~= "table" then
    errors.raise("invalid", "the %ss must be a table, not %s", what, text.quote(given))
  end
  for key in pairs(given) do
    if not known[key] then
      errors.raise("invalid", "unknown %s %s (%s)", what, text.quote(key), text.suggest(key, known))
    end
  end
end

---@param options moonpost.SendOptions
---@return number? delay
---@return number? due_at
local function timing_of(options)
  local delay, at = options.delay, options.at
  if options.wait ~= nil and options.wait ~= "confirm" then
    errors.raise("invalid", 'wait: %s is not allowed (try "confirm")', text.quote(options.wait))
  elseif (delay and at) or (options.wait and (delay or at)) then
    errors.raise("invalid", "give only one of `delay`, `at` and `wait`")
  elseif delay ~= nil then
    local seconds, reason = duration.parse(delay)
    return seconds or errors.raise("invalid", "delay: %s", reason)
  elseif at ~= nil then
    if type(at) ~= "number" or not (at >= 0 and at < LATEST) then
      errors.raise("invalid", "at: %s is not a time in Unix seconds", text.quote(at))
    end
    return nil, at
  end
end

---@param options moonpost.SendOptions
---@return { key: string, wait: number, max: number }
local function debounce_of(options)
  local given, spans = assert(options.debounce), {}
  check_keys(given, DEBOUNCE, "debounce option")
  if options.id ~= nil then
    errors.raise("invalid", "`id` cannot be given with `debounce`: later bursts would be dropped as duplicates")
  elseif options.delay or options.at then
    errors.raise("invalid", "`debounce` decides when the message goes, so it takes no `delay` or `at`")
  elseif given.key == nil and options.key == nil then
    errors.raise("invalid", 'debounce: `key` is missing (try `debounce = { key = doc.id, wait = "5s" }`)')
  end
  for _, name in ipairs { "wait", given.max and "max" } do
    local seconds, reason = duration.parse(given[name])
    if not (seconds and seconds > 0 and seconds <= LONGEST_BURST) then
      errors.raise("invalid", "debounce: %s: %s", name, reason or "it must be longer than zero, and at most a year")
    end
    spans[name] = seconds
  end
  return { key = outgoing.key(given.key or options.key), wait = spans.wait, max = spans.max or LONGEST_BURST }
end

---@param options moonpost.SendOptions
---@return moonpost.Intent?
local function intent_of(options)
  if options.key == nil and options.debounce == nil then
    return nil
  elseif options.wait then
    errors.raise("invalid", "a send with `key` or `debounce` waits its turn in the ledger, so it takes no `wait`")
  end
  return {
    key = options.key ~= nil and outgoing.key(options.key) or nil,
    debounce = options.debounce ~= nil and debounce_of(options) or nil,
  }
end

---@param app moonpost.AppSpec
---@param route moonpost.RouteSpec
---@param id string
---@param content_type string
---@param options moonpost.SendOptions
---@param traceparent? string
---@return string
local function properties_of(app, route, id, content_type, options, traceparent)
  if options.headers ~= nil and type(options.headers) ~= "table" then
    errors.raise("invalid", "the headers must be a table, not %s", text.quote(options.headers))
  end
  local key = options.key and outgoing.key(options.key)
  local headers = Headers.of_send(options.headers, traceparent, route.name, route.receipt_to, key)
  local properties, reason = Headers.encode(id, content_type, headers, options.properties, app.limits.nesting)
  return properties or errors.raise("invalid", "the headers and properties cannot be sent: %s", reason)
end

---A string is checked as the data that a consumer would find in it, or as it is if it holds no JSON.
---@param app moonpost.AppSpec
---@param route moonpost.RouteSpec
---@param data any
---@param properties string
function outgoing.validate(app, route, data, properties)
  if type(data) == "string" then
    local decoded, reason = content.decode(data, properties, app.limits)
    if reason then
      decoded, reason = content.decode(data, properties, app.limits, true)
    end
    data = reason and data or decoded
  end
  local refusal = route.refusal(data)
  if refusal then
    errors.raise("invalid", "route %s refuses the data: %s", text.quote(route.name), refusal)
  end
end

---Raises for anything that is wrong with the arguments.
---@param origin moonpost.Origin
---@param app moonpost.AppSpec
---@param route_name any
---@param data any
---@param options? moonpost.SendOptions
---@param traceparent? string
---@param hollow? boolean The data only stands in for some that is not known yet.
---@return moonpost.Envelope
function outgoing.envelope(origin, app, route_name, data, options, traceparent, hollow)
  local route, delay, due_at, intent = outgoing.route(app, route_name), nil, nil, nil
  if options ~= nil then
    check_keys(options, OPTIONS, "option")
    if options.properties ~= nil then
      check_keys(options.properties, PROPERTIES, "property")
    end
    intent, delay, due_at = intent_of(options), timing_of(options)
  end
  options = options or NONE
  local id = options.id ~= nil and outgoing.id(app, options.id) or origin.ids:uuid()
  local body, content_type = outgoing.body(app, data)
  local tracer, sampled, parent = origin.tracer, nil, nil
  if tracer and not hollow then
    -- A `traceparent` among the user's headers is the send's parent, and stays in the message as it is.
    if options.headers and type(options.headers) == "table" and options.headers.traceparent then
      traceparent = trace_context.read(options.headers) or traceparent
    end
    traceparent, sampled, parent = tracer:enter(traceparent)
  end
  local properties = not (intent or options.headers ~= nil or options.properties or route.receipt_to)
      and Headers.plain(id, content_type, traceparent)
    or properties_of(app, route, id, content_type, options, traceparent)
  if route.refusal and not hollow then
    outgoing.validate(app, route, data, properties)
  end
  -- With more than eight fields the table has room for what the producer adds, and is never rehashed.
  local envelope = {
    route = route.name,
    exchange = route.exchange,
    routing_key = route.routing_key,
    check = route.check,
    id = id,
    at = origin.host.time(),
    properties = properties,
    body = body,
    delay = delay,
    due_at = due_at,
    intent = intent,
  }
  if sampled then
    ---@cast tracer moonpost.Tracer
    tracer:sending(envelope, traceparent --[[@as string]], parent)
  end
  return envelope
end

---An intent that is no message. It is addressed to no queue, so a scanner of 0.1.0 cannot deliver it.
---@param origin moonpost.Origin
---@param intent moonpost.Intent
---@param body? string
---@return moonpost.Envelope
function outgoing.intent(origin, intent, body)
  local envelope = { exchange = "", routing_key = "", properties = NO_PROPERTIES, body = body or "" }
  envelope.at, envelope.intent = origin.host.time(), intent
  return envelope
end

---A cancel that is staged with a commit.
---@param origin moonpost.Origin
---@param app moonpost.AppSpec
---@param route_name any
---@param id any
---@return moonpost.Envelope
function outgoing.cancel(origin, app, route_name, id)
  return outgoing.intent(
    origin,
    { cancel = { route = outgoing.route(app, route_name).name, id = outgoing.id(app, id) } }
  )
end

---A stored message as a fresh send on its route, as that route stands now.
---@param origin moonpost.Origin
---@param app moonpost.AppSpec
---@param route moonpost.RouteSpec
---@param id string
---@param properties string
---@param body string
---@param content_type? string If the body is a new one.
---@return moonpost.Envelope
function outgoing.again(origin, app, route, id, properties, body, content_type)
  local old = native.amqp.decode_properties(properties, true, 255) or {}
  local options = { headers = old.headers, properties = {}, key = Headers.key(old) }
  for name in pairs(PROPERTIES) do
    options.properties[name] = old[name]
  end
  if content_type then
    options.properties.content_type, options.properties.content_encoding = content_type, nil
  end
  return {
    route = route.name,
    exchange = route.exchange,
    routing_key = route.routing_key,
    check = route.check,
    id = id,
    at = origin.host.time(),
    properties = properties_of(app, route, id, "application/json", options),
    body = body,
  }
end

return outgoing
