-- Reads a database's URL: which database, how to log in, and the limits on its use.

local duration = require "moonpost.duration"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local text = require "moonpost.text"

---@class moonpost.SqlTarget
---@field dialect moonpost.SqlDialect
---@field label string Names the server in errors, and holds no secret.
---@field variable string The one that holds its URL.
---@field settings table<string, string> For the driver. `host` and `port` are the first server's.
---@field servers { host: string, port: string }[] `host` is a name, an address or a socket's path.
---@field last_server? integer The one that last took a connection.
---@field collation? string Of MySQL's sessions.
---@field max_age number Seconds after which a connection is replaced.
---@field pool integer
---@field timeout number
---@field connect_timeout number
---@field max_result integer Bytes.

local DIALECTS = { postgres = "postgres", postgresql = "postgres", mysql = "mysql", mariadb = "mysql" }
local PORTS = { postgres = 5432, mysql = 3306 }
local MYSQL_SETTINGS =
  { host = true, sslmode = true, sslrootcert = true, sslcert = true, sslkey = true, collation = true }
local MYSQL_SSL_MODES = { disable = true, prefer = true, require = true, ["verify-full"] = true }
local SIZE_UNITS = { KiB = 1 << 10, MiB = 1 << 20 }
local ENCODING_HINT = "percent-encode / # ? @ and : in the user name and the password"

local target = {}

target.DIALECTS = DIALECTS
target.NAMES = { postgres = "PostgreSQL", mysql = "MySQL" }

---@param database? string The name of one of the app's `databases`; absent for the default one.
---@return string setting The variable that holds its URL, less MOONPOST_.
function target.setting(database)
  return database and ("SQL_%s_URL"):format(database:upper()) or "SQL_URL"
end

---@param found { variable: string }
---@param format string
---@param ... any
local function refuse(found, format, ...)
  errors.raise("invalid", "%s: " .. format, found.variable, ...)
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
  max_age = read_duration,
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
    found[name] = limit or refuse(found, "%s: %s", name, reason)
  elseif found.dialect == "mysql" and not MYSQL_SETTINGS[name] then
    local known = {}
    for _, names in ipairs { MYSQL_SETTINGS, LIMITS } do
      for key in pairs(names) do
        known[key] = true
      end
    end
    refuse(found, "unknown option %s (%s)", text.quote(name), text.suggest(name, known))
  elseif found.dialect == "mysql" and name == "collation" then
    found.collation = value:match "^utf8mb4_[%w_]+$"
      or refuse(found, "collation: %s is not one of utf8mb4 (try utf8mb4_unicode_ci)", text.quote(value))
  elseif found.dialect == "mysql" and name == "sslmode" and value == "verify-ca" then
    refuse(found, "sslmode: the MySQL driver checks the certificate only with its name (write sslmode=verify-full)")
  elseif found.dialect == "mysql" and name == "sslmode" and not MYSQL_SSL_MODES[value] then
    refuse(found, "sslmode: %s is no mode (%s)", text.quote(value), text.suggest(value, MYSQL_SSL_MODES))
  else
    found.settings[name] = value
  end
end

---@param found moonpost.SqlTarget
---@param url string With one host.
---@return table parts
local function parse_one(found, url)
  local parts, reason = native.parse_url(url)
  if not parts then
    refuse(found, "%s (%s)", reason, ENCODING_HINT)
  elseif parts.fragment or (parts.path .. parts.host .. (parts.query or "")):find "@" then
    -- A piece of the password has spilled into what follows it, so none of that may be quoted.
    refuse(found, "not a valid URL (%s)", ENCODING_HINT)
  elseif url:find "%%00" then
    refuse(found, "a NUL byte (%%00) cannot be sent to the database")
  end
  return parts --[[@as table]]
end

---@param url string?
---@param database? string
---@return moonpost.SqlTarget
function target.parse(url, database)
  local found = { variable = "MOONPOST_" .. target.setting(database), servers = {} } --[[@as any]]
  found.pool, found.timeout, found.connect_timeout, found.max_result, found.max_age = 10, 30, 10, 32 << 20, 1800
  if not url then
    errors.raise(
      "invalid",
      "%s is not set (try postgres://user:password@host/database, or mysql://...)",
      found.variable
    )
  end
  -- A URL that names a socket in its options has no host.
  local whole = tostring(url):gsub("^(%a+://)/", "%1localhost/"):gsub("^(%a+://[^/]*@)/", "%1localhost/")
  local start, hosts, rest = whole:match "^(%a+://[^/?#]*@)([^/?#]*)(.*)$"
  if not start then
    start, hosts, rest = whole:match "^(%a*:?/?/?)([^/?#]*)(.*)$"
  end
  local parts
  for host in (hosts .. ","):gmatch "([^,]*)," do
    parts = parse_one(found, start .. host .. rest)
    found.dialect = DIALECTS[parts.scheme] or refuse(found, "the scheme must be postgres:// or mysql://")
    table.insert(found.servers, { host = parts.host, port = tostring(parts.port or PORTS[found.dialect]) })
  end
  local first = found.servers[1]
  local settings = { host = first.host, port = first.port, user = parts.user, password = parts.password }
  settings.dbname, found.settings = #parts.path > 1 and native.url_decode(parts.path:sub(2)) or nil, settings
  if found.servers[2] and found.dialect == "postgres" then
    settings.target_session_attrs = "read-write"
  end
  for name, value in (parts.query or ""):gmatch "([^&=]+)=?([^&]*)" do
    set_option(found, native.url_decode(name), native.url_decode(value))
  end
  found.servers[1] = settings -- An option may have named another host or port.
  local places = {}
  for index, server in ipairs(found.servers) do
    places[index] = text.starts(server.host, "/") and server.host or server.host .. ":" .. server.port
  end
  found.label = ("%s at %s"):format(target.NAMES[found.dialect], table.concat(places, ","))
  return found
end

return target
