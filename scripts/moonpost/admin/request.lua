-- An HTTP request as the routes read it. Each reader raises for what is wrong.

local errors = require "moonpost.errors"
local native = require "moonpost.native"
local text = require "moonpost.text"

---@class moonpost.Request
---@field method string
---@field target string The path and the query, as they were sent.
---@field path string With its escapes.
---@field guarded boolean The API and the metrics. The rest holds nothing of the app.
---@field headers table<string, string> By lower-case name; repeats are joined.
---@field body string
---@field package query string
local Request = {}
Request.__index = Request

---@param arrival moonpost.Arrival
---@return moonpost.Request
function Request.new(arrival)
  local headers, list = {}, arrival.headers
  for at = 1, #list, 2 do
    local name, value = list[at]:lower(), list[at + 1]:match "^.*%S" or ""
    headers[name] = headers[name] and headers[name] .. ", " .. value or value
  end
  local path, query = arrival.target:match "^([^?]*)%??(.*)$"
  return setmetatable({
    method = arrival.method,
    target = arrival.target,
    path = path,
    guarded = path == "/metrics" or text.starts(path, "/api/"),
    headers = headers,
    body = arrival.body or "",
    query = query,
  }, Request)
end

---@package
---@return fun(): string?, string next Each parameter's name and value, decoded.
function Request:each_parameter()
  local next_pair = self.query:gsub("+", " "):gmatch "[^&]+"
  return function()
    local name, value = (next_pair() or ""):match "^(.[^=]*)=?(.*)$"
    return name and native.url_decode(name), native.url_decode(value or "")
  end
end

---@return table<string, string> values Of all the query's parameters; the last, if one is repeated.
function Request:query_values()
  local values = {}
  for name, value in self:each_parameter() do
    values[name] = value
  end
  return values
end

---The query's parameters. A misspelt one is refused, since it would widen a filter or send at once what should wait.
---@param known table<string, "text"|"number"|"list">
---@return table<string, any>
function Request:parameters(known)
  local given = {}
  for name, value in self:each_parameter() do
    if not known[name] then
      errors.raise("invalid", "unknown parameter %s (%s)", text.quote(name), text.suggest(name, known))
    elseif known[name] == "list" then
      given[name] = given[name] or {}
      table.insert(given[name], value)
    elseif known[name] == "text" then
      given[name] = value
    else
      given[name] = #value <= 24 and value:find "^%d+%.?%d*$" and tonumber(value)
        or errors.raise("invalid", "%s: %s is not a number", name, text.quote(value))
    end
  end
  return given
end

---@param limit number?
---@return integer rows For one page.
function Request.rows(limit)
  local rows = math.tointeger(limit or 50)
  return rows and rows >= 1 and rows <= 500 and rows
    or errors.raise("invalid", "limit: give a whole number from 1 to 500")
end

---The body's JSON object.
---@param known table<string, type>
---@return table<string, any>
function Request:fields(known)
  local given, reason = native.json.decode(self.body)
  if type(given) ~= "table" then
    errors.raise("invalid", "the body must be a JSON object%s", reason and ": " .. reason or "")
  end
  for name, value in pairs(given) do
    if not known[name] then
      errors.raise("invalid", "unknown field %s (%s)", text.quote(name), text.suggest(name, known))
    elseif type(value) ~= known[name] then
      errors.raise("invalid", "%s must be a %s", name, known[name] == "table" and "list" or known[name])
    end
  end
  return given
end

return Request
