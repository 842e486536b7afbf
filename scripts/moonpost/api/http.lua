-- `moonpost.http`: calls that wait for their reply, and raise unless it is a success.

local client = require "moonpost.clients.http"
local errors = require "moonpost.errors"
local guard = require "moonpost.app.guard"
local request = require "moonpost.clients.http_request"

---@class moonpost.Http
local http = {}

---@param options moonpost.HttpOptions
---@return moonpost.HttpResponse
function http.request(options)
  return errors.check(client.call(guard.scope(), request.new(options)))
end

---@param method string
---@return fun(url: string, options?: moonpost.HttpOptions): moonpost.HttpResponse
local function shorthand(method)
  return function(url, options)
    return errors.check(client.call(guard.scope(), request.new(options or {}, method, url)))
  end
end

http.get = shorthand "GET"
http.post = shorthand "POST"
http.put = shorthand "PUT"
http.patch = shorthand "PATCH"
http.delete = shorthand "DELETE"

return http
