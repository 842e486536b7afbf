-- Reads MOONPOST_SQL_URL: which database, how to log in, and the limits on its use.

local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local text = require "moonpost.text"

---@class moonpost.SqlTarget
---@field dialect moonpost.SqlDialect
---@field label string Names the server in errors, and holds no secret.
---@field settings table<string, string> For the driver. `host` is a name, an address or a socket's path.
---@field pool integer
---@field timeout number
---@field connect_timeout number
---@field max_result integer Bytes.

local DIALECTS = { postgres = "postgres", postgresql = "postgres", mysql = "mysql", mariadb = "mysql" }
local PORTS = { postgres = 5432, mysql = 3306 }
local MYSQL_SETTINGS = { host = true, sslmode = true, sslrootcert = true, sslcert = true, sslkey = true }
local MYSQL_SSL_MODES = { disable = true, prefer = true, require = true, ["verify-full"] = true }
local SIZE_UNITS = { KiB = 1 << 10, MiB = 1 << 20 }
local ENCODING_HINT = "percent-encode / # ? @ and : in the user name and the password"

local target = {}

target.DIALECTS = DIALECTS
target.NAMES = { postgres = "PostgreSQL", mysql = "MySQL" }

---@param format string
---@param ... any
local function refuse(format, ...)
  errors.raise("invalid", "MOONPOST_SQL_URL: " .. format, ...)
end

---@param value string
---@return number? seconds
---@return string? reason
local function read_duration(value)
  local seconds, reason = duration.parse(value)
  return seconds ~= 0 and seconds or nil, reason or "must be above zero"
end

---The options that are ours and not the driver's.
---@type table<string, fun(value: string): number?, string?>
local LIMITS = {
  pool = function(value)
    return tonumber(value:match "^[1-9]%d?%d?$" or ""), "must be a whole number from 1 to 999"
  end,
  timeout = read_duration,
  connect_timeout = function(value)
    -- libpq has an option of this name, in bare seconds, so existing URLs carry one.
    return read_duration(value:find "^%d+$" and value .. "s" or value)
  end,
  max_result = function(value)
    local amount, unit = value:match "^([1-9]%d?%d?%d?)(%a+)$"
    return SIZE_UNITS[unit] and tonumber(amount) * SIZE_UNITS[unit], "must be a size such as 64MiB or 512KiB"
  end,
}

---@param found moonpost.SqlTarget
---@param name string
---@param value string
local function set_option(found, name, value)
  if LIMITS[name] then
    local limit, reason = LIMITS[name](value)
    found[name] = limit or refuse("%s: %s", name, reason)
  elseif found.dialect == "mysql" and not MYSQL_SETTINGS[name] then
    local known = {}
    for _, names in ipairs { MYSQL_SETTINGS, LIMITS } do
      for key in pairs(names) do
        known[key] = true
      end
    end
    refuse("unknown option %s (%s)", text.quote(name), text.suggest(name, known))
  elseif found.dialect == "mysql" and name == "sslmode" and not MYSQL_SSL_MODES[value] then
    refuse("sslmode: %s is no mode (%s)", text.quote(value), text.suggest(value, MYSQL_SSL_MODES))
  else
    found.settings[name] = value
  end
end

---@param url string?
---@return moonpost.SqlTarget
function target.parse(url)
  if not url then
    errors.raise("invalid", "MOONPOST_SQL_URL is not set (try postgres://user:password@host/database, or mysql://...)")
  end
  -- A URL that names a socket in its options has no host.
  local whole = tostring(url):gsub("^(%a+://)/", "%1localhost/"):gsub("^(%a+://[^/]*@)/", "%1localhost/")
  local parts, reason = native.parse_url(whole)
  if not parts then
    return refuse("%s (%s)", reason, ENCODING_HINT) --[[@as any]]
  elseif parts.fragment or (parts.path .. parts.host .. (parts.query or "")):find "@" then
    -- A piece of the password has spilled into what follows it, so none of that may be quoted.
    refuse("not a valid URL (%s)", ENCODING_HINT)
  elseif whole:find "%%00" then
    refuse("a NUL byte (%%00) cannot be sent to the database")
  end
  local dialect = DIALECTS[parts.scheme] or refuse("the scheme must be postgres:// or mysql://")
  local settings = {
    host = parts.host,
    port = tostring(parts.port or PORTS[dialect]),
    user = parts.user,
    password = parts.password,
    dbname = #parts.path > 1 and native.url_decode(parts.path:sub(2)) or nil,
  }
  local found = { dialect = dialect, settings = settings, pool = 10, timeout = 30, connect_timeout = 10 }
  found.max_result = 32 << 20
  for name, value in (parts.query or ""):gmatch "([^&=]+)=?([^&]*)" do
    set_option(found, native.url_decode(name), native.url_decode(value))
  end
  local place = text.starts(settings.host, "/") and settings.host or settings.host .. ":" .. settings.port
  found.label = ("%s at %s"):format(target.NAMES[dialect], place)
  return found
end

return target
