-- Makes Lua 5.4 read and run a script as Redis's Lua 5.1 does.
--
-- In 5.1 every number is a double, printed with "%.14g". Here numbers that enter a script are made floats, and each
-- way from a number to text is taken over. `..` has no hook for numbers, so `a .. b` is compiled as `a | GLUE << b`.
-- Those operators rank where `..` does, and 5.1 has neither. A `__concat` would not be safe: see errors.lua.

local format, tointeger = string.format, math.tointeger

local GLUE = "moonpost_glue"

local dialect = {}

---@param value any
---@return any value A number as text, and all else as it is.
local function spell(value)
  if type(value) ~= "number" then
    return value
  end
  local whole = value ~= 0 and value < 1e14 and value > -1e14 and tointeger(value)
  return whole and tostring(whole) or format("%.14g", value)
end

local glue, held = {}, nil
setmetatable(glue, {
  -- The call with the right operand is followed at once by that with the left one.
  __shl = function(_, right)
    held = right
    return glue
  end,
  __bor = function(left)
    if type(left) == "string" and type(held) == "string" then
      return left .. held
    end
    for _, operand in ipairs { type(left), type(held) } do
      if operand ~= "string" and operand ~= "number" then
        error(format("attempt to concatenate a %s value", operand), 2)
      end
    end
    return spell(left) .. spell(held)
  end,
})

---@param source string
---@param at integer
---@return integer? last Of the comment or the string that begins here, if one does.
local function skip_literal(source, at)
  local level = source:match("^%-%-%[(=*)%[", at) or source:match("^%[(=*)%[", at)
  local quote = source:match("^[\"']", at)
  if level then
    return select(2, source:find("]" .. level .. "]", at, true)) or #source
  elseif not quote then
    return select(2, source:find("^%-%-[^\n]*", at))
  end
  local stop = source:find("[\\" .. quote .. "]", at + 1)
  while stop and source:sub(stop, stop) == "\\" do
    stop = source:find("[\\" .. quote .. "]", stop + 2)
  end
  return stop or #source
end

---@param code string Free of comments and strings.
---@return string? token One that Lua 5.1 does not know.
local function newer_syntax(code)
  for _, pattern in ipairs { "//", "[&|]", "<<", ">>", "::", "(~)%f[^~=]", "<%s*const%s*>", "<%s*close%s*>" } do
    local token = code:match(pattern)
    if token then
      return token
    end
  end
  return nil
end

---@param value any
---@return any value Cut to a whole number, as C does.
local function truncate(value)
  local number = tonumber(value)
  return number and (number < 0 and math.ceil(number) or math.floor(number)) or value
end

---@param template string
---@param ... any
---@return string
local function format_numbers(template, ...)
  local values, index = { ... }, 0
  for conversion in template:gmatch "%%[-+ #%d.]*(.)" do
    index = index + (conversion == "%" and 0 or 1)
    if conversion:find "[cdiouxX]" then
      values[index] = truncate(values[index])
    elseif conversion == "s" or conversion == "q" then
      values[index] = spell(values[index])
      if type(values[index]) ~= "string" then
        error(format("bad argument #%d to 'format' (string expected, got %s)", index + 1, type(values[index])), 2)
      end
    end
  end
  return format(template, table.unpack(values, 1, select("#", ...)))
end

---Gives `text:format()` the same meaning as `string.format` while a script runs.
---@param script function
---@return function
local function with_format_method(script)
  local strings, methods = getmetatable "", setmetatable({ format = format_numbers }, { __index = string })
  local restore = setmetatable({}, {
    __close = function()
      strings.__index = string
    end,
  })
  return function()
    local _ <close> = restore
    strings.__index = methods
    return (script())
  end
end

---@param source string
---@param globals table
---@return function? script
---@return string? reason
function dialect.compile(source, globals)
  local parts, from, at = { "local " .. GLUE .. " = ...; return function(...) " }, 1, 1
  local plain, reason = load(source, "@user_script", "t", globals)
  if not plain then
    return nil, reason
  end
  while from <= #source do
    at = source:find("[-[\"']", at) or #source + 1
    local last = at > #source and #source or skip_literal(source, at)
    if last then
      local code = source:sub(from, at - 1)
      local token = newer_syntax(code)
      if token then
        return nil,
          format("user_script:%d: unexpected symbol near '%s'", select(2, source:sub(1, at):gsub("\n", "")) + 1, token)
      end
      parts[#parts + 1] = code:gsub("%f[.]%.%.%f[^.]", " | " .. GLUE .. " << ") .. source:sub(at, last)
      from = last + 1
    end
    at = (last or at) + 1
  end
  local script = assert(load(table.concat(parts) .. "\nend", "@user_script", "t", globals))(glue)
  return source:find ":%s*format" and with_format_method(script) or script
end

---@param from table
---@param names string
---@return table
local function pick(from, names)
  local picked = {}
  for name in names:gmatch "%S+" do
    picked[name] = from[name]
  end
  return picked
end

-- Lua 5.1 has room for this many values on the stack of a C function.
local MAX_UNPACK = 7999

---@return table globals The part of the standard library that Redis offers.
function dialect.library()
  local globals =
    pick(_G, "assert error getmetatable ipairs next pairs rawequal rawget rawset select setmetatable type xpcall")
  globals._VERSION = "Lua 5.1"
  globals.math = pick(math, "abs acos asin atan cos exp fmod huge log max min modf pi sin sqrt tan")
  globals.table = pick(table, "insert remove sort")
  globals.string = pick(string, "byte char find gmatch gsub match reverse")
  globals.string.format = format_numbers
  for _, name in ipairs { "len", "lower", "upper", "rep", "sub" } do
    globals.string[name] = function(subject, first, last)
      return string[name](spell(subject), first and truncate(first), name == "sub" and last and truncate(last) or nil)
    end
  end

  function globals.tostring(value)
    return tostring(spell(value))
  end

  function globals.tonumber(value, base)
    local number = base and base ~= 10 and tonumber(spell(value), base) or (not base or base == 10) and tonumber(value)
    if not number and type(value) == "string" then
      local sign = value:lower():match "^([+-]?)inf$"
      number = sign and (sign == "-" and -math.huge or math.huge)
    end
    return number and number + 0.0 or nil
  end

  function globals.unpack(items, first, last)
    if (last or #items) - (first or 1) >= MAX_UNPACK then
      error("too many results to unpack", 2)
    end
    return table.unpack(items, first, last)
  end

  function globals.table.concat(items, separator, first, last)
    local spelled = {}
    for index = tointeger(first or 1), last or #items do
      spelled[#spelled + 1] = spell(items[index]) or false
    end
    return table.concat(spelled, spell(separator))
  end

  function globals.table.getn(items)
    return #items
  end

  for _, name in ipairs { "floor", "ceil" } do
    local round = math[name]
    globals.math[name] = function(value)
      return round(value) + 0.0
    end
  end

  function globals.math.pow(base, exponent)
    return base ^ exponent
  end

  return globals
end

return dialect
