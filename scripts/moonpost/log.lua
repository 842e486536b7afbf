-- One line per event: readable text, or JSON.

local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local text = require "moonpost.text"

local LEVELS = { debug = 1, info = 2, warn = 3, error = 4 }
local COLOURS = { debug = "2", info = "32", warn = "33", error = "31" }
local MAX_VALUE = 4000

---@class moonpost.Log
---@field verbose boolean Whether debug lines are written; a hot path asks before it builds one.
---@field private host moonpost.Host
---@field private least integer
---@field private json boolean
---@field private colour boolean
local Log = {}
Log.__index = Log

---@param host moonpost.Host
---@param options { log_level?: string, log_format?: string } These win over MOONPOST_LOG_LEVEL and _FORMAT.
---@return moonpost.Log
function Log.new(host, options)
  local level = options.log_level or host.getenv "MOONPOST_LOG_LEVEL" or "info"
  local format = options.log_format or host.getenv "MOONPOST_LOG_FORMAT" or "text"
  if not LEVELS[level] then
    errors.raise("invalid", "MOONPOST_LOG_LEVEL: %s is no level (%s)", text.quote(level), text.suggest(level, LEVELS))
  elseif format ~= "text" and format ~= "json" then
    errors.raise("invalid", 'MOONPOST_LOG_FORMAT: %s is no format (try "text" or "json")', text.quote(format))
  end
  local colour = host.system and host.system.isatty(2) and not host.getenv "NO_COLOR"
  return setmetatable(
    { host = host, least = LEVELS[level], verbose = level == "debug", json = format == "json", colour = colour },
    Log
  )
end

---@param value any
---@return string|number|boolean
local function scalar(value)
  if type(value) == "boolean" or (type(value) == "number" and math.abs(value) < math.huge) then
    return value
  end
  local plain = type(value) == "table" and not errors.is(value)
  return text.clip(plain and json.encode(value) or tostring(value), MAX_VALUE)
end

---@param level "debug"|"info"|"warn"|"error"
---@param message any
---@param fields? table<string, any>
function Log:write(level, message, fields)
  if LEVELS[level] < self.least then
    return
  end
  local time = self.host.time()
  local second, millisecond = math.floor(time), math.floor(time % 1 * 1000)
  if self.json then
    local entry = {}
    for key, value in pairs(fields or {}) do
      entry[text.utf8(tostring(key))] = scalar(value)
    end
    entry.time = ("%s.%03dZ"):format(os.date("!%Y-%m-%dT%H:%M:%S", second), millisecond)
    entry.level, entry.message = level, tostring(scalar(message))
    return self.host.log(json.encode(entry) .. "\n")
  end
  local label = ("%-5s"):format(level)
  local parts = {
    ("%s.%03d"):format(os.date("%Y-%m-%d %H:%M:%S", second), millisecond),
    self.colour and ("\27[%sm%s\27[0m"):format(COLOURS[level], label) or label,
    text.line(tostring(scalar(message))),
  }
  for _, key in ipairs(text.keys(fields or {})) do
    ---@cast fields table
    local value = text.line(tostring(scalar(fields[key])))
    if value == "" or value:find '[ "=]' then
      value = '"' .. value:gsub('"', '\\"') .. '"'
    end
    parts[#parts + 1] = text.line(tostring(key)) .. "=" .. value
  end
  self.host.log(table.concat(parts, " ") .. "\n")
end

---@param message any
---@param fields? table<string, any>
function Log:debug(message, fields)
  self:write("debug", message, fields)
end

---@param message any
---@param fields? table<string, any>
function Log:info(message, fields)
  self:write("info", message, fields)
end

---@param message any
---@param fields? table<string, any>
function Log:warn(message, fields)
  self:write("warn", message, fields)
end

---@param message any
---@param fields? table<string, any>
function Log:error(message, fields)
  self:write("error", message, fields)
end

return Log
