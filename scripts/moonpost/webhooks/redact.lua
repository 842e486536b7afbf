-- Takes secrets and signatures out of the error of a `verify`, which may well have quoted them.

local HIDDEN = "[hidden]"
-- A shorter value is a word or a number, and hiding it would only garble the error.
local SHORTEST_VALUE = 8
-- 16 bytes in base64.
local SHORTEST_MAC = 22

---@param word string
---@return string?
local function hide_mac(word)
  local random = word:find "%d" or (word:find "%l%u" and word:find "%u%u")
  return #word >= SHORTEST_MAC and random and HIDDEN or nil
end

---@param message string
---@param secrets table<string, string>
---@param request moonpost.Request
---@return string
return function(message, secrets, request)
  local doomed = {}
  for _, secret in pairs(secrets) do
    doomed[#doomed + 1] = secret
  end
  for _, values in ipairs { request.headers, request:query_values(), { request.target:match "%?(.*)" } } do
    for _, value in pairs(values) do
      doomed[#doomed + 1] = #value >= SHORTEST_VALUE and value or nil
      for part in value:gmatch "[^%s,;=]+" do
        doomed[#doomed + 1] = #part >= SHORTEST_VALUE and part or nil
      end
    end
  end
  table.sort(doomed, function(a, b)
    return #a > #b or (#a == #b and a < b)
  end)
  for _, value in ipairs(doomed) do
    if message:find(value, 1, true) then
      message = message:gsub(value:gsub("%p", "%%%0"), HIDDEN)
    end
  end
  -- The signature that `verify` worked out is known only by its look. A file's name is not one.
  return (
    message:gsub("([%w+/_=-]+)(%.?l?u?a?)", function(word, ending)
      return ending ~= ".lua" and hide_mac(word) and HIDDEN .. ending or nil
    end)
  )
end
