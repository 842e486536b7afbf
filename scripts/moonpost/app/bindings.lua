-- Which messages a consumer's bindings take, as the broker would decide it.

---@class moonpost.Binding
---@field exchange string
---@field pattern string

local bindings = {}

---@param subject string
---@return string[]
local function words_of(subject)
  local words = {}
  for word in (subject .. "."):gmatch "([^.]*)%." do
    words[#words + 1] = word
  end
  return words
end

---Whether an exchange of this type sends a routing key to a binding.
---@param kind string
---@param pattern string
---@param routing_key string
---@return boolean
local function matches(kind, pattern, routing_key)
  if kind ~= "topic" or pattern == routing_key then
    return kind == "fanout" or pattern == routing_key
  end
  local words, reached = routing_key == "" and {} or words_of(routing_key), { [0] = true }
  for _, wanted in ipairs(pattern == "" and {} or words_of(pattern)) do
    local further = { [0] = wanted == "#" and reached[0] }
    for index, word in ipairs(words) do
      if wanted == "#" then
        further[index] = reached[index] or further[index - 1]
      else
        further[index] = reached[index - 1] and (wanted == "*" or wanted == word)
      end
    end
    reached = further
  end
  return reached[#words] == true
end

---@param list moonpost.Binding[]
---@param source { exchange: string?, bind: string[] }
---@return moonpost.Binding[] list
function bindings.add(list, source)
  for _, pattern in ipairs(source.bind) do
    list[#list + 1] = { exchange = source.exchange, pattern = pattern }
  end
  return list
end

---@param app moonpost.AppSpec
---@param list moonpost.Binding[]
---@param exchange string
---@param routing_key string
---@return boolean
function bindings.reach(app, list, exchange, routing_key)
  local declared = app.exchanges[exchange]
  local kind = declared and declared.type or exchange:match "^amq%.(.*)$" or "direct"
  for _, binding in ipairs(list) do
    if binding.exchange == exchange and matches(kind, binding.pattern, routing_key) then
      return true
    end
  end
  return false
end

return bindings
