-- An exchange of the in-memory broker: its bindings, and the queues that a routing key reaches.

local list = require "moonpost.testing.list"

---@class moonpost.testing.Exchange
---@field name string
---@field type "direct"|"fanout"|"topic"
---@field durable boolean
---@field auto_delete boolean
---@field internal boolean
---@field bindings { queue: moonpost.testing.Queue, key: string }[]
---@field private routes table<string, moonpost.testing.Queue[]> Answers that hold until a binding changes.
local Exchange = {}
Exchange.__index = Exchange

---@param key string
---@return string[]
local function words(key)
  local found = {}
  for word in (key == "" and "" or key .. "."):gmatch "([^.]*)%." do
    found[#found + 1] = word
  end
  return found
end

---@param pattern string
---@param key string
---@return boolean
local function topic_matches(pattern, key)
  local given = words(key)
  -- `reached[n]`: the pattern so far can stand for the key's first n words.
  local reached = { [0] = true }
  for _, wanted in ipairs(words(pattern)) do
    local after = { [0] = wanted == "#" and reached[0] }
    for count, word in ipairs(given) do
      if wanted == "#" then
        after[count] = reached[count] or after[count - 1]
      else
        after[count] = reached[count - 1] and (wanted == "*" or wanted == word)
      end
    end
    reached = after
  end
  return reached[#given] or false
end

---Whether a binding takes a routing key, for each type of exchange.
---@type table<string, fun(binding: string, key: string): boolean>
Exchange.MATCHES = {
  direct = rawequal,
  topic = topic_matches,
  fanout = function()
    return true
  end,
}

---@param name string
---@param fields table Those of "exchange.declare".
---@return moonpost.testing.Exchange
function Exchange.new(name, fields)
  return setmetatable({
    name = name,
    type = fields.type,
    durable = fields.durable or false,
    auto_delete = fields.auto_delete or false,
    internal = fields.internal or false,
    bindings = {},
    routes = {},
  }, Exchange)
end

---@param queue moonpost.testing.Queue
---@param key string
function Exchange:bind(queue, key)
  self:unbind(queue, key)
  self.bindings[#self.bindings + 1] = { queue = queue, key = key }
end

---@param queue moonpost.testing.Queue
---@param key? string Every key by default.
function Exchange:unbind(queue, key)
  self.routes = {}
  self.bindings = list.filter(self.bindings, function(binding)
    return binding.queue ~= queue or (key and binding.key ~= key)
  end)
end

---@param key string
---@return moonpost.testing.Queue[]
function Exchange:route(key)
  local queues = self.routes[key]
  if not queues then
    queues = {}
    for _, binding in ipairs(self.bindings) do
      if Exchange.MATCHES[self.type](binding.key, key) and not list.find(queues, binding.queue) then
        queues[#queues + 1] = binding.queue
      end
    end
    self.routes[key] = queues
  end
  return queues
end

return Exchange
