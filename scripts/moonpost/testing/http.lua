-- `t.http`: stubs in place of the HTTP binding, so that the real client runs over them.

local errors = require "moonpost.errors"
local native = require "moonpost.native"
local replies = require "moonpost.testing.replies"
local text = require "moonpost.text"

local REPLY = { status = "number", headers = "table", body = "string", json = "any", delay = "any", fail = "string" }

---@class moonpost.testing.HttpReply
---@field status? integer 200 by default.
---@field headers? table<string, string|number>
---@field body? string
---@field json? any In place of `body`.
---@field delay? string Virtual time until the reply or the failure.
---@field fail? "refuse"|"reset"|"stall" No connection; no reply after the request went; or silence after it.

---@class moonpost.testing.HttpRequest
---@field method string
---@field url string
---@field headers table<string, string> By lower-case name.
---@field body? string
---@field data any The body's JSON, if its type says so.
---@field time number Virtual Unix seconds.

---@alias moonpost.testing.HttpAnswer moonpost.testing.HttpReply|fun(request: moonpost.testing.HttpRequest): moonpost.testing.HttpReply

---@class moonpost.testing.Http
---@field requests moonpost.testing.HttpRequest[] Those that reached a server, oldest first.
---@field services table<string, fun(request: moonpost.testing.HttpRequest)> By URL: the kit's own, which no stub sees.
---@field private world moonpost.testing.World
---@field private stubs { method: string, pattern: string, replies: moonpost.testing.HttpAnswer[] }[] Newest first.
---@field private missing string[]
local Http = {}
Http.__index = Http

---@param world moonpost.testing.World
---@return moonpost.testing.Http
function Http.new(world)
  return setmetatable({ world = world, requests = {}, services = {}, stubs = {}, missing = {} }, Http)
end

---Answers matching requests with each reply in turn; the last one repeats. The newest stub that matches is used.
---@param method string "*" matches any.
---@param url string A "*" in it matches any text. Without a "?" it matches whatever the query is.
---@param ... moonpost.testing.HttpAnswer An empty 200 by default.
function Http:stub(method, url, ...)
  if type(method) ~= "string" or type(url) ~= "string" then
    errors.raise("invalid", 'a stub needs a method and a URL (try t.http:stub("GET", "https://api.test/", reply))')
  end
  local list = { ... or {}, select(2, ...) }
  for _, reply in ipairs(list) do
    if type(reply) ~= "function" then
      replies.check(reply, REPLY)
    end
  end
  local pattern = url:gsub("^%a+://[^/?*]+$", "%0/"):gsub("%p", function(mark)
    return mark == "*" and ".*" or "%" .. mark
  end)
  table.insert(self.stubs, 1, { method = method:upper(), pattern = "^" .. pattern .. "$", replies = list })
end

---@return string[] descriptions Of the requests that no stub matched.
function Http:unstubbed()
  return self.missing
end

---@package
---@param request moonpost.testing.HttpRequest
---@return moonpost.testing.HttpReply
function Http:answer(request)
  for _, stub in ipairs(self.stubs) do
    local matches = request.url:find(stub.pattern) or request.url:match("^[^?]*"):find(stub.pattern)
    if matches and (stub.method == request.method or stub.method == "*") then
      local reply = replies.take(stub.replies)
      if type(reply) == "function" then
        reply = reply(request)
        replies.check(reply, REPLY)
      end
      return reply
    end
  end
  local advice = ("t.http:stub(%q, %q, { status = 200 })"):format(request.method, request.url)
  table.insert(self.missing, ("HTTP %s %s (try %s)"):format(request.method, request.url, advice))
  return { fail = "refuse" }
end

---@param wire moonpost.HttpWire
---@param time number
---@return moonpost.testing.HttpRequest
local function readable(wire, time)
  local headers = {}
  for _, line in ipairs(wire.headers) do
    local name, value = line:match "^([^:]+): (.*)$"
    name = (name or line:match "^(.*);$" or ""):lower()
    if name ~= "" then
      headers[name] = (headers[name] and headers[name] .. ", " or "") .. (value or "")
    end
  end
  local request = { method = wire.method, url = wire.url, headers = headers, body = wire.body, time = time }
  if wire.body and (headers["content-type"] or ""):find "json" then
    request.data = native.json.decode(wire.body)
  end
  return request
end

---@param reply moonpost.testing.HttpReply
---@param limit integer
---@return integer? status
---@return any headers
---@return string? body
local function result(reply, limit)
  local body, headers = reply.json ~= nil and assert(native.json.encode(reply.json)) or reply.body or "", {}
  if reply.fail then
    return nil, replies.FAILURES[reply.fail]
  elseif #body > limit then
    return nil, "the reply is too large", "limit"
  end
  local typed = reply.json == nil
  for _, name in ipairs(text.keys(reply.headers or {})) do
    table.move({ name, tostring(reply.headers[name]) }, 1, 2, #headers + 1, headers)
    typed = typed or name:lower() == "content-type"
  end
  if not typed then
    table.move({ "Content-Type", "application/json" }, 1, 2, #headers + 1, headers)
  end
  return reply.status or 200, headers, body
end

---@param machine moonpost.testing.Machine
---@return moonpost.HttpBinding
function Http:binding(machine)
  local binding = {}
  function binding.start(id, wire)
    local request = readable(wire, machine.host.time())
    local service, reply = self.services[request.url], {}
    if service then
      service(request)
    else
      reply = self:answer(request)
      self.requests[#self.requests + 1] = reply.fail ~= "refuse" and request or nil
    end
    return {
      result = function()
        return result(reply, wire.limit)
      end,
      sent = function()
        return reply.fail ~= "refuse"
      end,
      close = replies.deliver(self.world, reply, function()
        machine:signal(id)
      end),
    }
  end
  return binding
end

return Http
