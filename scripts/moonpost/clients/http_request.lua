-- Checks the options of an HTTP call and builds its request, and the request that follows a redirect.
--
-- Paths, queries and header values may hold secrets, so no message quotes them.

local effect = require "moonpost.clients.effect"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local text = require "moonpost.text"

local MAX_SIZE, REDIRECTS, MAX_REDIRECTS, LONGEST_URL = 8 * 1024 * 1024, 5, 20, 16000
local SHORTEST_SECRET = 8
local TOKEN = "^[%w!#$%%&'*+.^_`|~-]+$"
local PORTS = { http = 80, https = 443 }

local OPTIONS = {
  method = "string",
  url = "string",
  headers = "table",
  query = "table",
  json = "any",
  form = "table",
  body = "string",
  auth = "table",
  accept = "table",
  timeout = "any",
  max_size = "number",
  redirects = "number",
  ca = "string",
  cert = "string",
  key = "string",
}
local AUTH = { user = "string", password = "string", bearer = "string" }

-- A wrong value in these would make the server read part of the body as another request.
local FRAMING = { ["content-length"] = true, ["transfer-encoding"] = true }
-- Any other header may be a credential, and stays behind when a redirect leads to another origin.
local PUBLIC = { accept = true, ["accept-language"] = true, ["content-type"] = true, ["user-agent"] = true }
PUBLIC.traceparent, PUBLIC.tracestate = true, true

---@class moonpost.HttpRequest
---@field method string
---@field url string Without credentials.
---@field origin string Scheme, host and port.
---@field headers table<string, string[]> The lines of each header, by lower-case name.
---@field body? string
---@field accept table<integer, true>
---@field timeout number
---@field limit integer
---@field redirects integer
---@field ca? string
---@field cert? string
---@field key? string

local request = {}

---@param format string
---@param ... any
local function refuse(format, ...)
  errors.raise("invalid", "http: " .. format, ...)
end

---@param place string
---@param value any A plain value, or a list of them.
---@return string[]
local function values(place, value)
  local list = {}
  for key, item in pairs(type(value) == "table" and value or { value }) do
    local kind = type(item)
    if math.type(key) ~= "integer" or (kind ~= "string" and kind ~= "number" and kind ~= "boolean") then
      refuse("%s must be a string, a number, a boolean or a list of those", place)
    end
    list[key] = kind == "number" and native.json.encode(item) or tostring(item)
  end
  return list
end

---@param place string
---@param fields table
---@return string
local function url_encoded(place, fields)
  local encoded = {}
  for _, name in ipairs(text.keys(fields)) do
    for _, value in ipairs(values(place .. " " .. text.quote(name), fields[name])) do
      encoded[#encoded + 1] = native.url_encode(tostring(name)) .. "=" .. native.url_encode(value)
    end
  end
  return table.concat(encoded, "&")
end

---Sets a header, unless it is set already.
---@param self moonpost.HttpRequest
---@param name string
---@param value any
function request.default_header(self, name, value)
  local lines = {}
  for index, item in ipairs(values("the header " .. text.quote(name), value)) do
    if item:find "[\0-\8\10-\31\127]" then
      refuse("the header %s holds a line break or another control character: remove or encode it", text.quote(name))
    end
    lines[index] = item:find "%S" and name .. ": " .. item or name .. ";"
  end
  self.headers[name:lower()] = self.headers[name:lower()] or lines
end

---@param self moonpost.HttpRequest
---@param user? string
---@param password? string
local function basic_auth(self, user, password)
  if user or password then
    request.default_header(self, "Authorization", "Basic " .. native.base64((user or "") .. ":" .. (password or "")))
  end
end

---@param url string
---@return moonpost.Url?
---@return string origin Or the reason.
local function parse(url)
  if #url > LONGEST_URL then
    return nil, ("is longer than the limit of %d bytes"):format(LONGEST_URL)
  elseif url:find "[%c ]" then
    return nil, "holds a space, a line break or another control character: encode it, or pass it in `query`"
  elseif not PORTS[url:lower():match "^(%a+)://"] then
    return nil, 'must begin with "http://" or "https://"'
  end
  local parts, reason = native.parse_url(url)
  if not parts then
    return nil, "is not valid: " .. reason
  end
  local host = parts.host:find ":" and "[" .. parts.host .. "]" or parts.host:lower()
  if host:find "[\128-\255]" then
    host = native.ascii_host(host) or ""
  end
  if not host:find "^[^/?#@ ]+$" then
    return nil, "has a host that is not a name"
  end
  local port = parts.port and parts.port ~= PORTS[parts.scheme] and ":" .. parts.port or ""
  return parts, parts.scheme .. "://" .. host .. port
end

---@param self moonpost.HttpRequest
---@param parts moonpost.Url
---@param origin string
---@param more? string To add to the query.
local function aim(self, parts, origin, more)
  local query = parts.query or ""
  query = query .. (query ~= "" and more and more ~= "" and "&" or "") .. (more or "")
  local target = (parts.path .. (query ~= "" and "?" .. query or "")):gsub("[\128-\255]+", native.url_encode)
  self.origin, self.url = origin, origin .. target
  basic_auth(self, parts.user, parts.password)
end

---@param self moonpost.HttpRequest
---@param options moonpost.HttpOptions
local function set_body(self, options)
  local body, kind = options.body, "application/octet-stream"
  if (body and 1 or 0) + (options.form and 1 or 0) + (options.json ~= nil and 1 or 0) > 1 then
    refuse "give only one of json, form and body"
  elseif options.form then
    body, kind = url_encoded("the form field", options.form), "application/x-www-form-urlencoded"
  elseif options.json ~= nil then
    local reason
    kind, body, reason = "application/json", native.json.encode(options.json)
    if not body then
      refuse("json: %s", reason)
    end
  end
  if body and self.method == "HEAD" then
    refuse "a HEAD request has no body"
  elseif body then
    request.default_header(self, "Content-Type", kind)
  end
  -- Many servers refuse these methods without a Content-Length.
  self.body = body or ((self.method == "POST" or self.method == "PUT" or self.method == "PATCH") and "" or nil)
end

---@param self moonpost.HttpRequest
---@param options moonpost.HttpOptions
local function set_headers(self, options)
  for _, name in ipairs(text.keys(options.headers or {})) do
    if type(name) ~= "string" or not name:find(TOKEN) then
      refuse 'a header\'s name holds a space, a colon or a line break, or is no string (try { ["X-Name"] = "value" })'
    elseif FRAMING[name:lower()] then
      refuse("the header %s follows from the body: leave it out", text.quote(name))
    end
    request.default_header(self, name, options.headers[name])
  end
  local auth = options.auth --[[@as table?]]
  if auth then
    effect.check("http: auth", auth, AUTH)
    if auth.bearer then
      request.default_header(self, "Authorization", "Bearer " .. auth.bearer)
    elseif not auth.user then
      refuse "auth needs a bearer, or a user and a password"
    end
    basic_auth(self, auth.user, auth.password)
  end
  request.default_header(self, "User-Agent", "moonpost")
end

---@param name string
---@param value any
---@param low integer
---@param high integer
---@return integer
local function whole(name, value, low, high)
  local number = type(value) == "number" and math.tointeger(value)
  if not number or number < low or number > high then
    refuse("%s must be a whole number from %d to %d, not %s", name, low, high, text.quote(value))
  end
  return number --[[@as integer]]
end

---Raises for bad options.
---@param options moonpost.HttpOptions
---@param method? string In place of the option.
---@param url? any In place of the option.
---@return moonpost.HttpRequest
function request.new(options, method, url)
  effect.check("http: options", options, OPTIONS)
  method, url = method or options.method or "GET", url or options.url
  if not method:find(TOKEN) then
    refuse('%s is not a method (try "POST")', text.quote(method))
  elseif type(url) ~= "string" then
    refuse("the URL must be a string, not %s", text.quote(url))
  end
  local parts, origin = parse(url)
  if not parts then
    refuse("the URL %s", origin)
  end
  local self = {
    method = method:upper(),
    headers = {},
    accept = {},
    timeout = effect.timeout("http", options.timeout),
    limit = whole("max_size", options.max_size or MAX_SIZE, 0, 1 << 30),
    redirects = whole("redirects", options.redirects or REDIRECTS, 0, MAX_REDIRECTS),
    ca = options.ca,
    cert = options.cert,
    key = options.key,
  }
  for _, status in pairs(options.accept or {}) do
    self.accept[whole("each status in accept", status, 100, 599)] = true
  end
  set_headers(self, options)
  set_body(self, options)
  aim(self, parts --[[@as moonpost.Url]], origin, options.query and url_encoded("the query field", options.query))
  return self
end

---Takes the request's own header values, and the keys in its URL, out of a text, since a server may echo a credential.
---@param self moonpost.HttpRequest
---@param words string
---@return string
function request.conceal(self, words)
  local function hide(value)
    words = #value >= SHORTEST_SECRET
        and words:find(value, 1, true)
        and words:gsub(value:gsub("%p", "%%%0"), "[hidden]")
      or words
  end
  for _, name in ipairs(text.keys(self.headers)) do
    for _, line in ipairs(not PUBLIC[name] and self.headers[name] or {}) do
      for value in line:sub(#name + 2):gmatch "[^%s;=]+" do
        hide(value)
      end
    end
  end
  for value in self.url:sub(#self.origin + 1):gmatch "[^/?&=]+" do
    hide(value:find "%d" and value or "") -- A plain word of the path is no credential, and may explain the refusal.
  end
  return words
end

---Turns a request into the one that a redirect asks for.
---@param self moonpost.HttpRequest
---@param status integer
---@param location string
---@return string? refusal Why it is not followed.
function request.redirect(self, status, location)
  local reads = self.method == "GET" or self.method == "HEAD"
  if status < 303 and not reads then
    -- Browsers go on with a GET, whose success would pass for that of a write which never happened.
    return "it would turn the call into a GET (use the new URL, or list the status in `accept`)"
  end
  local url, reason = native.resolve_url(self.url, location)
  if not url then
    return "its URL is not valid: " .. reason
  end
  local parts, origin = parse(url)
  if not parts then
    return "its URL " .. origin
  elseif parts.scheme == "http" and text.starts(self.origin, "https:") then
    return "it leads from https to http"
  end
  if origin ~= self.origin then
    for name in pairs(self.headers) do
      self.headers[name] = PUBLIC[name] and self.headers[name] or nil
    end
    self.cert, self.key = nil, nil
  end
  if status == 303 and not reads then
    self.method, self.body, self.headers["content-type"] = "GET", nil, nil
  end
  aim(self, parts, origin)
  return nil
end

return request
