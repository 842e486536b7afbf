-- What a canary needs of the broker, and which changes of an app it cannot try.
--
-- The old code still handles most messages, and may have to go on alone. So a new binding must not bring it messages
-- that it does not know, and nothing is declared early except what the new code's sends cannot do without.

local app = require "moonpost.app"
local errors = require "moonpost.errors"
local text = require "moonpost.text"

local canary_plan = {}

---@param path string
---@param change string
---@return moonpost.Error
local function refusal(path, change)
  local message = "%s: a canary cannot try this, since %s (make that change first, with a plain reload)"
  return errors.new("refused", message:format(path, change))
end

---@param spec moonpost.AppSpec
---@param route moonpost.RouteSpec
---@return boolean
local function sends_alike(spec, route)
  for _, other in pairs(spec.routes) do
    if other.exchange == route.exchange and other.routing_key == route.routing_key then
      return true
    end
  end
  return false
end

---@param before moonpost.ConsumerSpec
---@param after moonpost.ConsumerSpec
---@return string? event One of the new `awaits`, for which a wait could time out although its event has come.
local function unread_event(before, after)
  for _, event in ipairs(text.keys(after.awaits or {})) do
    local old, new = (before.awaits or {})[event], after.awaits[event]
    if not old or old.exchange ~= new.exchange or table.concat(old.bind, " ") ~= table.concat(new.bind, " ") then
      return event
    end
  end
end

---@param old moonpost.AppSpec
---@param new moonpost.AppSpec
---@return table<string, true>? queues Those of new consumers that new routes lead to. Messages wait there until promotion.
---@return moonpost.Error?
function canary_plan.queues(old, new)
  for _, name in ipairs(text.keys(old.consumers)) do
    local before, after = old.consumers[name], new.consumers[name]
    if after and not before.batch ~= not after.batch then
      return nil, refusal("consumers." .. name, "only one of the two handlers takes a list")
    end
    local event = after and unread_event(before, after)
    if event then
      return nil, refusal(("consumers.%s.awaits.%s"):format(name, event), "the old code does not read those events")
    end
  end
  local queues = {}
  for _, name in ipairs(text.keys(new.routes)) do
    local route, reached = new.routes[name], {}
    if route.check and not (old.routes[name] or {}).check then
      return nil, refusal("routes." .. name, "the old code does not know its checks")
    end
    for _, consumer in ipairs(app.audience(old, route)) do
      reached[consumer.name] = true
    end
    for _, consumer in ipairs(not sends_alike(old, route) and app.audience(new, route) or {}) do
      if not old.consumers[consumer.name] then
        queues[consumer.queue] = true
      elseif not reached[consumer.name] then
        local change = ("the new route %s would reach its old handler, through a new binding"):format(name)
        return nil, refusal("consumers." .. consumer.name, change)
      end
    end
  end
  return queues
end

return canary_plan
