-- Reads MOONPOST_AMQP_URL and MOONPOST_REDIS_URL. No error here quotes a URL, since it may hold a password.

local errors = require "moonpost.errors"
local native = require "moonpost.native"
local text = require "moonpost.text"

---@class moonpost.Endpoint: moonpost.Address
---@field user? string
---@field password? string
---@field vhost? string
---@field heartbeat? integer
---@field database? integer
---@field sentinel? string The name under which these sentinels know the primary.
---@field sentinel_user? string
---@field sentinel_password? string
---@field replicas? integer How many replicas must have a write before it counts.

local ENCODE_HINT = "in a user name or password, write / # ? @ : % and accented letters percent-encoded, as in %2F"
local TLS_OPTIONS = { cacertfile = "ca", certfile = "cert", keyfile = "key", server_name_indication = "name" }

local AMQP = {
  variable = "MOONPOST_AMQP_URL",
  example = "amqp://user:password@host:5672/vhost",
  ports = { amqp = 5672, amqps = 5671 },
  options = { heartbeat = "integer" },
}
local REDIS = {
  variable = "MOONPOST_REDIS_URL",
  example = "redis://:password@host:6379/0",
  ports = { redis = 6379, rediss = 6379 },
  options = { sentinel = "string", sentinel_user = "string", sentinel_password = "string", replicas = "integer" },
}

-- What OpenSSL says when trying again will not help, and the next step. An alert is the server's verdict on us.
local TLS_ADVICE = {
  { "^TLS cannot use", "check cacertfile, certfile and keyfile" },
  { "^TLS.* alert .*certificate", "the server wants a client certificate that it trusts: set certfile and keyfile" },
  { "^TLS.* alert unknown ca", "the server does not trust our certificate: check certfile" },
  { "^TLS.* mismatch", "use the name in the server's certificate as the host, or set server_name_indication" },
  { "^TLS handshake.*certificate", "check the server's certificate, and name its CA with cacertfile" },
  { "^TLS handshake.*wrong version number", "that port does not speak TLS: check the port and the scheme" },
}

local endpoints = {}

---@param kind table
---@param format string
---@param ... any
local function refuse(kind, format, ...)
  errors.raise("invalid", "%s: %s", kind.variable, format:format(...))
end

---@param kind table
---@param endpoint moonpost.Endpoint
---@param query string
local function read_options(kind, endpoint, query)
  for name, written in query:gmatch "([^&=]+)=?([^&]*)" do
    local value = native.url_decode(written) --[[@as any]]
    if TLS_OPTIONS[name] then
      if not endpoint.tls then
        refuse(kind, "the option %s needs TLS (add an s to the scheme)", name)
      end
      endpoint.tls[TLS_OPTIONS[name]] = value
    elseif not kind.options[name] then
      local known = { table.unpack(text.keys(kind.options)) }
      table.move(text.keys(TLS_OPTIONS), 1, 4, #known + 1, known)
      refuse(kind, "unknown option %s (try one of: %s)", text.quote(name), table.concat(known, ", "))
    elseif kind.options[name] == "string" then
      endpoint[name] = value
    elseif value:find "^%d%d?%d?%d?$" then
      endpoint[name] = tonumber(value)
    else
      refuse(kind, "the option %s must be a whole number below 10000", name)
    end
  end
end

---@param kind table
---@param written string
---@return moonpost.Endpoint
---@return string path
local function read_url(kind, written)
  local scheme, rest = written:match "^(%a+)://(.*)$"
  if not (scheme and kind.ports[scheme:lower()]) then
    refuse(kind, "this is not a URL like %s", kind.example)
  end
  local authority, tail = rest:match "^([^/?#]*)(.*)$"
  local login = authority:match "^(.*)@" or ""
  if tail:find "[@#]" or login:find "[@\x80-\xFF]" or login:gsub("%%%x%x", ""):find "%%" then
    refuse(kind, "the URL is ambiguous (%s)", ENCODE_HINT)
  end
  local url, reason = native.parse_url(written)
  if not url then
    refuse(kind, "%s (the form is %s; %s)", reason, kind.example, ENCODE_HINT)
  end
  ---@cast url moonpost.Url
  scheme = scheme:lower()
  local endpoint = {
    host = url.host,
    port = url.port or kind.ports[scheme],
    tls = scheme:find "s$" and scheme ~= "redis" and {} or nil,
    user = url.user ~= "" and url.user or nil,
    password = url.password,
  }
  read_options(kind, endpoint, url.query or "")
  return endpoint, url.path
end

---The URLs of one setting name one service, so what one of them leaves out is taken from the first that gives it.
---@param kind table
---@param list moonpost.Endpoint[]
local function share(kind, list)
  for _, giver in ipairs(list) do
    for _, taker in ipairs(list) do
      if (giver.tls == nil) ~= (taker.tls == nil) then
        refuse(kind, "some of the URLs use TLS and some do not (give them all one scheme)")
      elseif not (taker.user or taker.password) then
        taker.user, taker.password = giver.user, giver.password
      end
      for name, value in pairs(giver) do
        taker[name] = taker[name] or (name ~= "user" and name ~= "password" and value or nil)
      end
      for name, value in pairs(giver.tls or {}) do
        taker.tls[name] = taker.tls[name] or value
      end
    end
  end
end

---@param kind table
---@param setting string? URLs, apart by commas or spaces.
---@param read_path fun(endpoint: moonpost.Endpoint, path: string)
---@return moonpost.Endpoint[]
local function read_all(kind, setting, read_path)
  local list = {}
  for written in (setting or ""):gsub("[,%s]+(%a+://)", "\n%1"):gmatch "[^\r\n]+" do
    local endpoint, path = read_url(kind, written:match "^%s*(.-)%s*$")
    read_path(endpoint, path)
    list[#list + 1] = endpoint
  end
  if not list[1] then
    refuse(kind, "not set (set it to a URL like %s, or start private servers with `moonpost dev`)", kind.example)
  end
  share(kind, list)
  return list
end

---@param setting string?
---@return moonpost.Endpoint[]
function endpoints.amqp(setting)
  local list = read_all(AMQP, setting, function(endpoint, path)
    endpoint.vhost = path ~= "/" and native.url_decode(path:sub(2)) or nil
  end)
  for _, endpoint in ipairs(list) do
    endpoint.vhost = endpoint.vhost or "/"
    endpoint.user, endpoint.password = endpoint.user or "guest", endpoint.password or (endpoint.user and "" or "guest")
  end
  return list
end

---@param setting string?
---@return moonpost.Endpoint[]
function endpoints.redis(setting)
  return read_all(REDIS, setting, function(endpoint, path)
    local digits = path:match "^/(%d?%d?%d?%d?%d?)/?$"
    if not digits then
      refuse(REDIS, "the path must be a database number, as in %s", REDIS.example)
    end
    endpoint.database = math.tointeger(tonumber(digits))
  end)
end

---@param reason string Why a socket closed.
---@param variable string
---@return string? refusal The reason and the next step, if it lies in how TLS is set up.
function endpoints.tls_refusal(reason, variable)
  for _, entry in ipairs(TLS_ADVICE) do
    if reason:find(entry[1]) then
      return ("%s (%s in %s)"):format(reason, entry[2], variable)
    end
  end
end

---Of two addresses' failures, the one to report: a refusal needs mending, whereas a server that is away comes back.
---@param earlier moonpost.Error?
---@param later moonpost.Error?
---@return moonpost.Error?
function endpoints.graver(earlier, later)
  return earlier and earlier.code == "refused" and earlier or later
end

---@param endpoint moonpost.Address
---@return string
function endpoints.label(endpoint)
  return (endpoint.host:find ":" and "[%s]:%d" or "%s:%d"):format(endpoint.host, endpoint.port)
end

return endpoints
