-- Strict equality: an integer is not a float, -0.0 is not 0.0, NaN is NaN, and an empty list is not an empty object.

local function kind(value)
  local meta = getmetatable(value)
  return math.type(value) or type(value) == "table" and meta and meta.__name or type(value)
end

local function same(left, right)
  if kind(left) ~= kind(right) then
    return false
  elseif math.type(left) == "float" then
    return string.pack("d", left) == string.pack("d", right) or (left ~= left and right ~= right)
  elseif type(left) ~= "table" then
    return left == right
  end
  for key, value in pairs(left) do
    if not same(value, right[key]) then
      return false
    end
  end
  for key in pairs(right) do
    if left[key] == nil then
      return false
    end
  end
  return true
end

return same
