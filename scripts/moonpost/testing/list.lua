-- Membership of short lists. The world keeps its things in lists, since the order of `pairs` differs between runs.

local list = {}

---@generic T
---@param items T[]
---@param item T
---@return integer? index
function list.find(items, item)
  for index = 1, #items do
    if items[index] == item then
      return index
    end
  end
  return nil
end

---@generic T
---@param items T[]
---@param item T
function list.remove(items, item)
  local index = list.find(items, item)
  if index then
    table.remove(items, index)
  end
end

---@generic T
---@param items T[]
---@return T[]
function list.copy(items)
  return table.move(items, 1, #items, 1, {})
end

---@generic T
---@param items T[]
---@param keep fun(item: T): any
---@return T[]
function list.filter(items, keep)
  local kept = {}
  for _, item in ipairs(items) do
    if keep(item) then
      kept[#kept + 1] = item
    end
  end
  return kept
end

return list
