-- Reads OpenTelemetry's standard variables. As its specification asks, a wrong value is reported and then ignored:
-- these variables are often set for a whole cluster, and must not keep a worker from its messages.

local native = require "moonpost.native"
local request = require "moonpost.clients.http_request"
local text = require "moonpost.text"

local OTLP = "OTEL_EXPORTER_OTLP_"
local DEFAULT_ENDPOINT = "http://localhost:4318"
local PROTOCOLS = { ["http/protobuf"] = "protobuf", ["http/json"] = "json" }
local SAMPLERS = {
  always_on = { ratio = 1 },
  always_off = { ratio = 0 },
  traceidratio = {},
  parentbased_always_on = { ratio = 1, follows_parent = true },
  parentbased_always_off = { ratio = 0, follows_parent = true },
  parentbased_traceidratio = { follows_parent = true },
}

---@class moonpost.SpanSettings
---@field warnings string[] They quote no URL and no header.
---@field http? moonpost.HttpOptions For each export. Absent if spans are off, as are the fields below.
---@field origin string The collector's scheme, host and port.
---@field format "protobuf"|"json"
---@field resource table<string, string>
---@field ratio number The share of traces that are sampled.
---@field follows_parent? boolean A message's own flag decides instead.
---@field delay number Seconds for which spans gather.
---@field patience number Seconds for which one batch is tried.
---@field queue integer
---@field batch integer

---@class moonpost.SpanVariables
---@field get fun(name: string): string?
---@field warnings string[]
local Variables = {}
Variables.__index = Variables

---@param name string
---@param format string
---@param ... any
function Variables:warn(name, format, ...)
  self.warnings[#self.warnings + 1] = name .. ": " .. format:format(...)
end

---@param name string Less OTEL_EXPORTER_OTLP_.
---@return string variable The one for traces if that is set, and else the one for all signals.
function Variables:otlp(name)
  return self.get(OTLP .. "TRACES_" .. name) and OTLP .. "TRACES_" .. name or OTLP .. name
end

---@generic T
---@param name string
---@param choices table<string, T>
---@param default string
---@return T
function Variables:choice(name, choices, default)
  local word = (self.get(name) or default):lower()
  if choices[word] == nil then
    local known = table.concat(text.keys(choices), ", ")
    self:warn(name, '%s is not supported, so "%s" is used (choose from: %s)', text.quote(word), default, known)
    return choices[default]
  end
  return choices[word]
end

---@param name string
---@param default number
---@param low number
---@param high number
---@return number
function Variables:number(name, default, low, high)
  local written = self.get(name)
  local number = tonumber(written or default)
  if not (number and number >= low and number <= high) then
    self:warn(name, "%s is not a number from %d to %d, so %d is used", text.quote(written), low, high, default)
    return default
  end
  return number
end

---@param name string
---@param default integer
---@return number seconds A day for 0, which stands for no limit.
function Variables:timeout(name, default)
  local milliseconds = self:number(name, default, 0, 1 << 31)
  return milliseconds > 0 and milliseconds / 1000 or 86400
end

---@param name string
---@return table<string, string> map From a list such as "a=1,b=x%20y".
function Variables:map(name)
  local map = {}
  for entry in (self.get(name) or ""):gmatch "[^,%s][^,]*" do
    local key, value = entry:match "^([^=]-)%s*=%s*(.-)%s*$"
    if not key or key == "" then
      self:warn(name, "it is ignored, since it is not a list such as name=value,other=value (write a comma as %%2C)")
      return {}
    end
    map[native.url_decode(key)] = native.url_decode(value)
  end
  return map
end

---@return string? url
---@return string variable
function Variables:endpoint()
  local name, exporters = self:otlp "ENDPOINT", self.get "OTEL_TRACES_EXPORTER"
  local url, named = self.get(name), ("," .. (exporters or ""):lower() .. ","):find ",%s*otlp%s*,"
  if not (url or named) or self:choice("OTEL_SDK_DISABLED", { ["true"] = true, ["false"] = false }, "false") then
    return nil, name
  elseif not named and not self:choice("OTEL_TRACES_EXPORTER", { otlp = true, none = false }, "otlp") then
    return nil, name
  elseif name == OTLP .. "ENDPOINT" then
    local base, query = (url or DEFAULT_ENDPOINT):match "^([^?]*)(.*)$"
    url = base:gsub("/$", "") .. "/v1/traces" .. query
  end
  return url, name
end

---@param url string
---@return moonpost.HttpOptions
function Variables:http(url)
  local name = self:otlp "HEADERS"
  local headers = self:map(name)
  local sound, err = pcall(request.new, { headers = headers }, "POST", DEFAULT_ENDPOINT)
  if not sound then
    self:warn(name, "it is ignored (%s)", tostring(err))
  end
  return {
    method = "POST",
    url = url,
    headers = sound and headers or {},
    timeout = ("%dms"):format(math.ceil(1000 * self:timeout(self:otlp "TIMEOUT", 10000))),
    ca = self.get(self:otlp "CERTIFICATE"),
    cert = self.get(self:otlp "CLIENT_CERTIFICATE"),
    key = self.get(self:otlp "CLIENT_KEY"),
  }
end

---@param get fun(name: string): string? Gives nil for a variable that is empty.
---@return moonpost.SpanSettings
return function(get)
  local settings = { warnings = {} } --[[@as any]]
  local variables = setmetatable({ get = get, warnings = settings.warnings }, Variables)
  local url, name = variables:endpoint()
  if not url then
    return settings
  end
  local sound, call = pcall(request.new, {}, "POST", url)
  if not sound then
    variables:warn(name, "no spans are exported, since %s", (tostring(call):gsub("^http: ", "")))
    return settings
  end
  settings.http, settings.origin = variables:http(url), call.origin
  settings.format = variables:choice(variables:otlp "PROTOCOL", PROTOCOLS, "http/protobuf")
  variables:choice(variables:otlp "COMPRESSION", { none = true }, "none")
  settings.resource = variables:map "OTEL_RESOURCE_ATTRIBUTES"
  settings.resource["service.name"] = get "OTEL_SERVICE_NAME" or settings.resource["service.name"]
  local sampler = variables:choice("OTEL_TRACES_SAMPLER", SAMPLERS, "parentbased_always_on")
  settings.ratio = sampler.ratio or variables:number("OTEL_TRACES_SAMPLER_ARG", 1, 0, 1)
  settings.follows_parent = sampler.follows_parent
  settings.delay = variables:number("OTEL_BSP_SCHEDULE_DELAY", 5000, 0, 1 << 31) / 1000
  settings.patience = variables:timeout("OTEL_BSP_EXPORT_TIMEOUT", 30000)
  -- The usual 2,048 would not hold what a busy worker makes during one export.
  settings.queue = math.floor(variables:number("OTEL_BSP_MAX_QUEUE_SIZE", 16384, 1, 1 << 31))
  local batch = variables:number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512, 1, 1 << 31)
  settings.batch = math.min(math.floor(batch), settings.queue)
  return settings
end
