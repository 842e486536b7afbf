-- Checks the body that an operator has corrected for a replay, before anything is stored or sent.

local content = require "moonpost.message.body"
local errors = require "moonpost.errors"
local identity = require "moonpost.message.identity"
local labels = require "moonpost.message.labels"
local outgoing = require "moonpost.message.outgoing"
local preview = require "moonpost.roles.consumer.preview"
local text = require "moonpost.text"
local validation = require "moonpost.app.validation"

local edits = {}

---@param format string
---@param ... any
local function refuse(format, ...)
  errors.raise("invalid", "the new body is refused: " .. format, ...)
end

---A handler may read any bytes from `msg.body`, so JSON is asked only where the message shows that it is expected.
---@param old moonpost.Notice
---@param limits moonpost.Limits
---@return boolean
local function expects_json(old, limits)
  local media_type = labels.read(old.properties).media_type or ""
  local _, reason = content.decode(old.body, old.properties, limits, true)
  return not reason or media_type:find "json$" ~= nil or old.error:find("the body is not JSON", 1, true) ~= nil
end

---@param generation moonpost.Generation
---@param spec moonpost.ConsumerSpec
---@param old moonpost.Notice
---@param new moonpost.Notice
local function check_for_consumer(generation, spec, old, new)
  local routing_key = old.routing_key or ""
  local message = { id = old.message_id, routing_key = routing_key, properties = new.properties, body = new.body }
  local delivery = preview.delivery(generation, spec, message)
  local has_data = spec.reads or spec.validate or expects_json(old, generation.app.limits)
  local key, reason = preview.ask(generation, delivery, function(msg)
    local data = msg[has_data and "data" or "content"]
    local refusal = spec.validate and validation.refusal(spec.validate, data)
    if refusal then
      return nil, refusal
    end
    local given, err = delivery.key, nil
    if spec.keyed and spec.key then
      given, err = spec.key(msg)
    end
    return given ~= nil and outgoing.key(given) or nil, err
  end)
  if reason or delivery.defect then
    refuse("%s", ((reason or delivery.defect):gsub("rejected: ", "", 1)))
  elseif delivery.digest ~= old.digest and old.digest ~= identity.of(routing_key, old.message_id or "") then
    -- Finished steps and transactions are found by the identity, so they would all run again.
    local name = text.quote(delivery.name or delivery.id)
    refuse("its id would be %s, which is another message (send that, and discard this one)", name)
  elseif spec.keyed and old.key and old.key ~= (key or "") then
    local format = "it has its place in the line of key %s, and would have key %s (send it anew, and discard this one)"
    refuse(format, text.quote(old.key), text.quote(key or ""))
  end
end

---@param app moonpost.AppSpec
---@param route? moonpost.RouteSpec
---@param old moonpost.Notice
---@param new moonpost.Notice
local function check_for_route(app, route, old, new)
  local _, reason = content.decode(new.body, new.properties, app.limits, true)
  if old.hollow then
    refuse "this send keeps no body: its route's `resend` hook gives it"
  elseif reason and expects_json(old, app.limits) then
    refuse("%s", reason)
  elseif route and route.refusal then
    outgoing.validate(app, route, new.body, new.properties)
  end
end

---The message with another body. A text is taken as it is, in UTF-8 and not compressed, whatever the sender's labels
---said of the old body; other bytes keep those labels. Raises if the body cannot stand in for the old one. May wait.
---@param generation moonpost.Generation
---@param old moonpost.Notice
---@param body string
---@return moonpost.Notice
function edits.apply(generation, old, body)
  local app, new = generation.app, {}
  for name, value in pairs(old) do
    new[name] = value
  end
  new.body = body
  if #body > app.limits.body then
    refuse("it is larger than the limit of %d bytes (limits.body)", app.limits.body)
  elseif utf8.len(body) then
    new.body, new.properties = body:gsub("^\xEF\xBB\xBF", ""), labels.of_plain_text(old.properties)
  elseif utf8.len(old.body) and not labels.read(old.properties).charset then
    refuse(
      "it is %s (save it as UTF-8)",
      body:find "^[\xFE\xFF][\xFE\xFF]" and "UTF-16" or "not UTF-8, as the old one is"
    )
  end
  if new.body == "" then
    refuse "it is empty"
  elseif not old.consumer then
    check_for_route(app, app.routes[old.route], old, new)
  elseif app.consumers[old.consumer] then
    check_for_consumer(generation, app.consumers[old.consumer], old, new)
  end
  return new
end

return edits
