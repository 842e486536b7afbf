-- Checks of plain data. Each takes a value and its path, and returns the value in the form that we work with.

local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local text = require "moonpost.text"

local UNITS = { [""] = 1, B = 1, KiB = 1 << 10, MiB = 1 << 20, GiB = 1 << 30 }

---@alias moonpost.Check fun(value: any, path: string): any

---How to write a list of what a check takes.
---@type table<moonpost.Check, string>
local ADVICE = setmetatable({}, { __mode = "k" })

local schema = {}

---@param path string
---@param format string
---@param ... any
---@return any never
function schema.refuse(path, format, ...)
  return errors.raise("invalid", "%s%s", path ~= "" and path .. ": " or "", format:format(...))
end
local refuse = schema.refuse

---@param path string
---@param key any
---@return string
function schema.path(path, key)
  if type(key) == "string" and key:find "^[%a_][%w_]*$" then
    return path == "" and key or path .. "." .. key
  end
  return ("%s[%s]"):format(path, text.quote(key))
end

---@param kind string A Lua type.
---@return moonpost.Check
function schema.of_type(kind)
  return function(value, path)
    if type(value) ~= kind then
      refuse(path, "%s is not a %s", text.quote(value), kind)
    end
    return value
  end
end

---@type moonpost.Check
function schema.callable(value, path)
  local meta = type(value) == "table" and getmetatable(value)
  if type(value) ~= "function" and not (type(meta) == "table" and rawget(meta, "__call")) then
    local advice = value == true and " (does the module end with `return function(msg) ... end`?)" or ""
    refuse(path, "%s is not a function%s", text.quote(value), advice)
  end
  return value
end

---@param least integer
---@param most integer
---@return moonpost.Check
function schema.text(least, most)
  return function(value, path)
    if type(value) ~= "string" or #value < least or #value > most or not utf8.len(value) or value:find "%c" then
      refuse(path, "%s is not a text of %d to %d bytes", text.quote(value), least, most)
    end
    return value
  end
end

---A name that becomes part of queue names and Redis keys.
---@type moonpost.Check
function schema.name(value, path)
  if type(value) ~= "string" or #value > 100 or not value:find "^[%w_.\x80-\xFF-]+$" or not utf8.len(value) then
    refuse(path, '%s is not a name (use up to 100 bytes of letters, digits, "_", "-" and ".")', text.quote(value))
  end
  return value
end

---@param least integer
---@param most integer
---@return moonpost.Check
function schema.integer(least, most)
  return function(value, path)
    local integer = type(value) == "number" and math.tointeger(value)
    if not integer or integer < least or integer > most then
      refuse(path, "%s is not a whole number from %d to %d", text.quote(value), least, most)
    end
    return integer
  end
end

---@param least string
---@param most? string
---@return moonpost.Check seconds
function schema.duration(least, most)
  local shortest, longest = duration.parse(least), most and duration.parse(most) or math.huge
  local function check(value, path)
    local seconds, reason = duration.parse(value)
    if not seconds then
      refuse(path, "%s", reason)
    elseif seconds < shortest then
      refuse(path, '%s is too short (the least is "%s")', text.quote(value), least)
    elseif seconds > longest then
      refuse(path, '%s is too long (the most is "%s")', text.quote(value), most)
    end
    return seconds
  end
  ADVICE[check] = 'list each wait in turn, as in { "1s", "10s", "1m" }'
  return check
end

---@param word string
---@return moonpost.Check
function schema.boolean_or(word)
  return function(value, path)
    if type(value) ~= "boolean" and value ~= word then
      refuse(path, 'must be true, false or "%s", not %s', word, text.quote(value))
    end
    return value
  end
end

---@param least integer
---@param most integer
---@return moonpost.Check bytes
function schema.size(least, most)
  return function(value, path)
    local digits, unit = tostring(value):match "^(%d+) ?(%a*)$"
    local bytes = UNITS[unit] and (tonumber(digits) + 0.0) * UNITS[unit]
    if not bytes then
      local letter = (unit or ""):upper():match "^([KMG])I?B?$"
      local meant = letter and digits .. letter .. "iB" or "8MiB"
      refuse(path, '%s is not a size (try "%s", or a number of bytes)', text.quote(value), meant)
    end
    return schema.integer(least, most)(bytes, path)
  end
end

---@param ... string
---@return moonpost.Check
function schema.choice(...)
  local known = {}
  for _, choice in ipairs { ... } do
    known[choice] = true
  end
  return function(value, path)
    if not known[value] then
      refuse(path, "%s is not allowed here (%s)", text.quote(value), text.suggest(value, known))
    end
    return value
  end
end

---@param check moonpost.Check
---@param single? boolean A string stands for a list of one.
---@return moonpost.Check
function schema.list(check, single)
  local advice = ADVICE[check] or 'list the values without names, as in { "a", "b" }'
  return function(value, path)
    if single and type(value) == "string" then
      return { check(value, path) }
    elseif type(value) ~= "table" then
      local fits = type(value) == "string" and pcall(check, value, path)
      refuse(
        path,
        "%s is not a list (%s)",
        text.quote(value),
        fits and ("try { %s }"):format(text.quote(value)) or advice
      )
    end
    for _, key in ipairs(text.keys(value)) do
      if math.type(key) ~= "integer" or key < 1 or key > #value then
        refuse(path, "takes a list, so the key %s has no place in it (%s)", text.quote(key), advice)
      end
    end
    local list = {}
    for index = 1, #value do
      list[index] = check(value[index], schema.path(path, index))
    end
    return list
  end
end

---@param check_key moonpost.Check
---@param check moonpost.Check
---@return moonpost.Check
function schema.map(check_key, check)
  return function(value, path)
    local map = {}
    for _, key in ipairs(text.keys(schema.of_type "table"(value, path))) do
      if type(key) ~= "string" then
        refuse(schema.path(path, key), "each entry needs a name (try `name = { ... }`)")
      end
      map[check_key(key, schema.path(path, key))] = check(value[key], schema.path(path, key))
    end
    return map
  end
end

---@param fields table<string, { [1]: moonpost.Check, default: any, required: string? }> `required` is an example.
---@return moonpost.Check
function schema.record(fields)
  local names, check_table = text.keys(fields), schema.of_type "table"
  -- Handlers have their options checked at each call, and always under the same path.
  local last_path, paths = nil, {}
  return function(value, path)
    local unknown -- The first by name, so that the error is the same each time.
    for key in pairs(check_table(value, path)) do
      if not fields[key] and (unknown == nil or tostring(key) < tostring(unknown)) then
        unknown = key
      end
    end
    if unknown ~= nil then
      refuse(schema.path(path, unknown), "unknown key (%s)", text.suggest(unknown, fields))
    end
    if path ~= last_path then
      local fresh = {}
      for index, name in ipairs(names) do
        fresh[index] = schema.path(path, name)
      end
      last_path, paths = path, fresh
    end
    local record, its_paths = {}, paths
    for index = 1, #names do
      local name = names[index]
      local field, given = fields[name], value[name]
      if given == nil and field.required then
        refuse(its_paths[index], "missing (try `%s = %s`)", name, field.required)
      elseif given == nil then
        given = field.default
      end
      if given ~= nil then
        record[name] = field[1](given, its_paths[index])
      end
    end
    return record
  end
end

return schema
