-- Looks for an operator's words in a text, whatever the case of either, in any script.

local cases = require("moonpost.native").cases

local BEYOND_ASCII = "[\xC2-\xF4][\x80-\xBF]*"

local search = {}

---@param character string
---@return string?
local function lower(character)
  return utf8.len(character) == 1 and utf8.char((cases(utf8.codepoint(character)))) or nil
end

---@param bytes string
---@return string lower Bytes that are not UTF-8 stay as they are.
function search.fold(bytes)
  return (bytes:lower():gsub(BEYOND_ASCII, lower))
end

---@param bytes string
---@param folded string Words from `fold`.
---@return boolean
function search.holds(bytes, folded)
  return search.fold(bytes):find(folded, 1, true) ~= nil
end

---For a script in Redis, which knows only the cases of ASCII.
---@param folded string
---@return string[] pairs The upper and then the lower case of each of its other letters.
function search.letters(folded)
  local list, seen = {}, {}
  for character in folded:gmatch(BEYOND_ASCII) do
    local upper = utf8.len(character) == 1 and utf8.char((select(2, cases(utf8.codepoint(character)))))
    if upper and upper ~= character and not seen[upper] then
      list[#list + 1], list[#list + 2], seen[upper] = upper, character, true
    end
  end
  if seen["Σ"] then -- The one common letter with two lower cases.
    list[#list + 1], list[#list + 2] = "ς", "σ"
  end
  return list
end

return search
