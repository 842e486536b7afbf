-- Redis's glob patterns, as KEYS, SCAN and CONFIG GET read them.

---@param pattern string
---@param at integer Just after the opening bracket.
---@param char string
---@return boolean matches
---@return integer after
local function class(pattern, at, char)
  local negated, found = pattern:sub(at, at) == "^", false
  at = negated and at + 1 or at
  while at <= #pattern and pattern:sub(at, at) ~= "]" do
    local low, dash, high = pattern:match("(.)(.?)(.?)", at)
    if low == "\\" and dash ~= "" then
      found, at = found or dash == char, at + 2
    elseif dash == "-" and high ~= "" then
      found, at = found or (low <= char and char <= high) or (high <= char and char <= low), at + 3
    else
      found, at = found or low == char, at + 1
    end
  end
  return found ~= negated, at + 1
end

---@param pattern string
---@param subject string
---@return boolean
return function(pattern, subject)
  local at, index, star_at, star_index = 1, 1, nil, 0
  while index <= #subject do
    local token, char = pattern:sub(at, at), subject:sub(index, index)
    local matches, after = token == "?" or token == char, at + 1
    if token == "[" then
      matches, after = class(pattern, after, char)
    elseif token == "\\" and at < #pattern then
      matches, after = pattern:sub(after, after) == char, after + 1
    end
    if token == "*" then
      at, star_at, star_index = after, after, index
    elseif matches then
      at, index = after, index + 1
    elseif star_at then
      at, index, star_index = star_at, star_index + 1, star_index + 1
    else
      return false
    end
  end
  return not pattern:find("[^*]", at)
end
