-- Translates a statement's placeholders, `?` or `$1`, into its database's own, and checks the values for them.
--
-- Only the placeholders change. The values travel apart from the text.

local errors = require "moonpost.errors"
local lists = require "moonpost.clients.sql.lists"
local null = require("moonpost.native").json.null
local text = require "moonpost.text"

-- Both protocols count parameters in 16 bits.
local MAX_VALUES = 65535

---@class moonpost.SqlStatement
---@field written string
---@field text string
---@field values table
---@field limit? integer Bytes of its result, in place of the URL's `max_result`.

---@class moonpost.SqlTemplate
---@field text string
---@field count integer How many values it takes.
---@field order integer[] For each placeholder in the text, the value that it stands for.
---@field pieces string[] The text before each placeholder, and after the last.
---@field reordered? boolean The values must be put in the order of the placeholders.

local Binary = { __name = "moonpost.SqlBinary" }

local statement = {}

---@param bytes string
---@return table
function statement.binary(bytes)
  return setmetatable({ bytes = bytes }, Binary)
end

---@param source string
---@param from integer At an opening quote.
---@param escapes boolean Whether a backslash hides the next byte.
---@return integer after
local function skip_quoted(source, from, escapes)
  local quote = source:sub(from, from)
  local stops = escapes and "[\\" .. quote .. "]" or quote
  local at = source:find(stops, from + 1)
  while at and (source:sub(at, at) == "\\" or source:sub(at + 1, at + 1) == quote) do
    at = source:find(stops, at + 2)
  end
  return (at or #source) + 1
end

---@param source string
---@param from integer At "/*".
---@param nests boolean
---@return integer after
local function skip_comment(source, from, nests)
  local depth, at = 1, from + 2
  while depth > 0 and at <= #source do
    local pair = source:sub(at, at + 1)
    local change = pair == "*/" and -1 or nests and pair == "/*" and 1 or 0
    depth, at = depth + change, at + (change == 0 and 1 or 2)
  end
  return at
end

---Each gives the place after the string, quoted name or comment that begins at `at`, if one does.
---@type table<moonpost.SqlDialect, fun(source: string, at: integer): integer?>
local SKIP = {
  postgres = function(source, at)
    local tag = source:match("^%$%$", at) or source:match("^%$[%a_\128-\255][%w_\128-\255]*%$", at)
    if tag then
      return (select(2, source:find(tag, at + #tag, true)) or #source) + 1
    elseif source:find("^[eE]'", at) then
      return skip_quoted(source, at + 1, true)
    elseif source:find("^['\"]", at) then
      return skip_quoted(source, at, false)
    end
    return source:find("^/%*", at) and skip_comment(source, at, true) or source:match("^%-%-[^\r\n]*()", at)
  end,
  mysql = function(source, at)
    if source:find("^['\"`]", at) then
      return skip_quoted(source, at, source:sub(at, at) ~= "`")
    elseif source:find("^#", at) or source:find("^%-%-%s", at) then
      return source:match("^[^\n]*()", at)
    end
    return source:find("^/%*", at) and skip_comment(source, at, false) or nil
  end,
}

---Whether a question mark belongs to one of jsonb's operators `@?`, `?|`, `?&` and `? 'key'`. In `?||` and `?&&`
---it is a placeholder before another operator.
---@param source string
---@param at integer
---@return boolean
local function is_operator(source, at)
  local following = source:sub(at + 1, at + 2)
  return source:sub(at - 1, at) == "@?"
    or (following:find "^[|&]" ~= nil and following ~= "||" and following ~= "&&")
    or source:find("^%s*'", at + 1) ~= nil
end

---@param source string
---@param dialect moonpost.SqlDialect
---@return { from: integer, to: integer, number: integer?, escaped: boolean? }[] marks
---@return integer highest The highest `$n`; 0 if there is none.
local function find_marks(source, dialect)
  local marks, highest, at, skip = {}, 0, 1, SKIP[dialect]
  while at <= #source do
    local after = skip(source, at) or source:match("^[%w_\128-\255][%w_$\128-\255]*()", at)
    local digits = not after and source:match("^%$(%d+)", at)
    if digits then
      local number = math.min(math.tointeger(tonumber(digits)) or math.maxinteger, MAX_VALUES + 1)
      marks[#marks + 1] = { from = at, to = at + #digits, number = number }
      highest, after = math.max(highest, number), at + #digits + 1
    elseif not after and source:sub(at, at) == "?" then
      if dialect == "postgres" and source:sub(at + 1, at + 1) == "?" then
        marks[#marks + 1], after = { from = at, to = at + 1, escaped = true }, at + 2
      elseif dialect == "mysql" or not is_operator(source, at) then
        marks[#marks + 1] = { from = at, to = at }
      end
    end
    at = after or at + 1
  end
  return marks, highest
end

---@param source string
---@param dialect moonpost.SqlDialect
---@return moonpost.SqlTemplate
local function translate(source, dialect)
  if source:find("\0", 1, true) then
    errors.raise("invalid", "sql: the statement holds a NUL byte (pass bytes as a value, with sql.binary)")
  end
  local marks, highest = find_marks(source, dialect)
  local parts, pieces, piece, order, from = {}, {}, "", {}, 1
  for _, mark in ipairs(marks) do
    piece, from = piece .. source:sub(from, mark.from - 1), mark.to + 1
    if mark.number == 0 then
      errors.raise("invalid", "sql: there is no $0 (the first value is $1)")
    elseif mark.number or (highest == 0 and not mark.escaped) then
      order[#order + 1] = mark.number or #order + 1
      -- The space keeps `LIMIT?` from becoming the name `LIMIT$1`.
      piece = dialect == "postgres" and piece:find("^[%w_]", -1) and piece .. " " or piece
      pieces[#order], parts[#order] = piece, piece .. (dialect == "postgres" and "$" .. order[#order] or "?")
      piece = ""
    elseif dialect == "mysql" then
      errors.raise("invalid", "sql: the statement mixes ? and $1 (use one kind)")
    else
      piece = piece .. "?"
    end
  end
  pieces[#order + 1] = piece .. source:sub(from)
  return {
    text = table.concat(parts) .. pieces[#order + 1],
    count = highest > 0 and highest or #order,
    order = order,
    pieces = pieces,
    reordered = highest > 0 and dialect == "mysql",
  }
end

---@type table<moonpost.SqlDialect, table<string, moonpost.SqlTemplate>>
local templates = { postgres = setmetatable({}, { __mode = "v" }), mysql = setmetatable({}, { __mode = "v" }) }

---@param value any
---@param dialect moonpost.SqlDialect
---@return string? fault
local function fault_of(value, dialect)
  local kind = type(value)
  if kind == "string" then
    if not utf8.len(value) or (dialect == "postgres" and value:find("\0", 1, true)) then
      return "is not text that the database can hold (wrap bytes in sql.binary)"
    end
  elseif kind == "number" then
    if dialect == "mysql" and value - value ~= 0 then
      return "is not a finite number, which MySQL cannot hold"
    end
  elseif kind == "table" then
    local advice = "a list goes in `IN (?)`, and rows in `VALUES ?`; for JSON, pass moonpost.json.encode(value)"
    return getmetatable(value) ~= Binary and ("is a table (%s)"):format(advice) or nil
  elseif value ~= nil and kind ~= "boolean" then
    return ("is a %s (pass a string, a number, a boolean or nil)"):format(kind)
  end
  return nil
end

---MySQL takes no float after LIMIT or OFFSET, and in Lua `4 / 2` is one.
---@param pieces string[]
---@param values table In the order of the placeholders.
local function mend_limits(pieces, values)
  local counts = false ---@type any
  for index = 1, values.n do
    if counts or type(values[index]) == "number" then
      local before = pieces[index]:sub(-40):lower()
      counts = before:find "%f[%w_]limit%s*$" or before:find "%f[%w_]offset%s*$" or counts and before:find "^%s*,%s*$"
      values[index] = counts and type(values[index]) == "number" and math.tointeger(values[index]) or values[index]
    end
  end
end

---@param value any
---@return boolean
local function is_list(value)
  return type(value) == "table" and value ~= null and getmetatable(value) ~= Binary
end

---The start of a statement, with a question mark for each literal and without comments, so that it shows no value.
---@param dialect moonpost.SqlDialect
---@param written string
---@param limit integer How many of its bytes are read.
---@return string
function statement.outline(dialect, written, limit)
  local parts, at, skip = {}, 1, SKIP[dialect]
  while at <= math.min(#written, limit) do
    local after, first, shown = skip(written, at), written:sub(at, at), nil
    if after then
      local is_name = first == "`" or (first == '"' and dialect == "postgres")
      shown = not is_name and (first:find "[-/#]" and " " or "?") or nil
    elseif first:find "%d" then
      after, shown = written:match("^[%w_.]*()", at), "?"
    else
      after = written:match("^[%a_\128-\255][%w_$\128-\255]*()", at) or written:match("^%$%d+()", at) or at + 1
    end
    parts[#parts + 1], at = shown or written:sub(at, math.min(after - 1, limit)), after
  end
  return (table.concat(parts):gsub("%s+", " "):gsub("^ ", ""):gsub(" $", ""))
end

---Raises if the statement and its values do not fit together.
---@param dialect moonpost.SqlDialect
---@param written string
---@param values table With its length in `n`. It becomes part of the statement.
---@return moonpost.SqlStatement
function statement.new(dialect, written, values)
  if type(written) ~= "string" or not written:find "%S" then
    errors.raise("invalid", "sql: the first argument must be a statement, not %s", text.quote(written))
  end
  local template = templates[dialect][written] or translate(written, dialect)
  templates[dialect][written] = template
  if template.count > MAX_VALUES then
    errors.raise("limit", "sql: a statement takes at most %d values (split it)", MAX_VALUES)
  elseif template.count ~= values.n then
    errors.raise("invalid", "sql: %s takes %d value(s) but got %d", text.quote(written), template.count, values.n)
  end
  local places ---@type integer[]?
  for index = 1, values.n do
    if is_list(values[index]) then
      template, values, places = lists.spread(template, values, dialect, is_list)
      break
    end
  end
  if values.n > MAX_VALUES then
    errors.raise(
      "limit",
      "sql: a statement takes at most %d values, and its lists make %d (split them)",
      MAX_VALUES,
      values.n
    )
  end
  local floats = false
  for index = 1, values.n do
    if values[index] == null then
      values[index] = nil
    end
    local fault = fault_of(values[index], dialect)
    if fault then
      errors.raise("invalid", "sql: value %d %s", places and places[index] or index, fault)
    end
    floats = floats or (type(values[index]) == "number" and math.type(values[index]) == "float")
  end
  if template.reordered then
    local given = values
    values = { n = #template.order }
    for index, number in ipairs(template.order) do
      values[index] = given[number]
    end
  end
  if floats and dialect == "mysql" then
    mend_limits(template.pieces, values)
  end
  return { written = written, text = template.text, values = values }
end

---Cuts a file of statements at each semicolon that is not in a string, a quoted name or a comment.
---@param dialect moonpost.SqlDialect
---@param source string
---@return string[] statements
function statement.split(dialect, source)
  source = source:gsub("^\xEF\xBB\xBF", "")
  local statements, from, at, empty = {}, 1, 1, true
  while at <= #source + 1 do
    local after = SKIP[dialect](source, at) or source:match("^[%w_\128-\255][%w_$\128-\255]*()", at)
    if at > #source or source:sub(at, at) == ";" then
      statements[#statements + 1] = not empty and source:sub(from, at - 1) or nil
      from, empty = at + 1, true
    else
      empty = empty and not source:find("^%a", at)
    end
    at = after or at + 1
  end
  return statements
end

return statement
