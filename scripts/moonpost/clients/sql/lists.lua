-- Spreads a Lua list over placeholders of its own: after IN, and as the rows after VALUES.
--
-- A list in any other place stays one value, and is refused. So a list that arrives in a message where a number was
-- expected cannot change what a statement means.

local errors = require "moonpost.errors"

local lists = {}

---@param list table
---@param number integer
---@return integer length
local function length_of(list, number)
  local count = 0
  for _ in pairs(list) do
    count = count + 1
  end
  for index = 1, count do
    if list[index] == nil then
      errors.raise(
        "invalid",
        "sql: value %d is a table with names or holes, not a list (write sql.null for NULL)",
        number
      )
    end
  end
  return count
end

---SQL has no empty list, so this spells a test that means the same.
---@param before string Up to and including IN.
---@param dialect moonpost.SqlDialect
---@return string
local function in_nothing(before, dialect)
  if dialect == "mysql" then
    return before .. " (SELECT NULL FROM DUAL WHERE false)"
  end
  local negated = before:lower():find "%f[%w_]not%s+in$"
  return negated and before:sub(1, negated - 1) .. " <> ALL ('{}')" or before:sub(1, -3) .. " = ANY ('{}')"
end

---@param template moonpost.SqlTemplate
---@param given table
---@param dialect moonpost.SqlDialect
---@param is_list fun(value: any): boolean
---@return moonpost.SqlTemplate template For these values only.
---@return table values
---@return integer[] places For each value, the one that it came from.
function lists.spread(template, given, dialect, is_list)
  local values, places, pieces, parts, marks = { n = 0 }, {}, {}, {}, {}

  local function mark(value, number, before)
    local count = values.n + 1
    values.n, values[count], places[count], pieces[count] = count, value, number, before or ""
    return dialect == "postgres" and "$" .. count or "?"
  end

  local function tuple(list, number, width)
    local cells = {}
    if length_of(list, number) ~= width or width == 0 then
      errors.raise("invalid", "sql: the rows in value %d must be lists of one length (write sql.null for NULL)", number)
    end
    for index = 1, width do
      cells[index] = mark(list[index], number)
    end
    return "(" .. table.concat(cells, ", ") .. ")"
  end

  local function items(list, number, rows)
    local spelled, width = {}, rows and is_list(list[1]) and length_of(list[1], number) or 0
    for index = 1, length_of(list, number) do
      local item = list[index]
      spelled[index] = rows and tuple(is_list(item) and item or {}, number, width) or mark(item, number)
    end
    return table.concat(spelled, ", ")
  end

  local before = template.pieces[1]
  for index, number in ipairs(template.order) do
    local value, after, lowered = given[number], template.pieces[index + 1], before:lower()
    local bare, bracketed =
      lowered:match "%f[%w_]in()%s*$", after:find "^%s*%)" and lowered:match "%f[%w_]in()%s*%(%s*$"
    if is_list(value) and (bare or bracketed) then
      before, after = before:sub(1, (bare or bracketed) - 1), bracketed and after:match "^%s*%)(.*)$" or after
      parts[index] = next(value) == nil and in_nothing(before, dialect)
        or ("%s (%s)"):format(before, items(value, number, is_list(value[1])))
    elseif is_list(value) and lowered:find "%f[%w_]values%s*$" then
      if next(value) == nil then
        errors.raise("invalid", "sql: value %d has no rows, and VALUES needs one (skip the statement)", number)
      end
      parts[index] = before .. items(value, number, true)
    else
      -- On PostgreSQL a value that is used twice stays one, so that either place can give it its type.
      marks[number] = dialect == "postgres" and marks[number] or mark(value, number, before)
      parts[index] = before .. marks[number]
    end
    before = after
  end
  return { text = table.concat(parts) .. before, count = values.n, order = {}, pieces = pieces }, values, places
end

return lists
