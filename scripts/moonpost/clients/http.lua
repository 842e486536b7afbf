-- Makes an HTTP call: its exchanges under one deadline, and what their outcome means for the attempt.

local duration = require "moonpost.duration"
local effect = require "moonpost.clients.effect"
local errors = require "moonpost.errors"
local native = require "moonpost.native"
local request = require "moonpost.clients.http_request"
local task = require "moonpost.async.task"
local text = require "moonpost.text"
local trace_context = require "moonpost.trace_context"

local SHORTEST_RETRY_AFTER, LONGEST_RETRY_AFTER = 1, 3600
local UNPROCESSED_TRIES, EXPLANATION_BYTES = 10, 200
local COMPRESSIONS = { gzip = true, ["x-gzip"] = true, deflate = true }
local REDIRECTS = { [301] = true, [302] = true, [303] = true, [307] = true, [308] = true }
-- A gateway says with these that it has no answer from the server behind it, which may have acted all the same.
local GATEWAY_ERRORS = { [502] = true, [504] = true }
local SAFE = { GET = true, HEAD = true, OPTIONS = true }

local Response = { __name = "moonpost.HttpResponse" }

---@param self moonpost.HttpResponse
---@param key any
---@return any
function Response.__index(self, key)
  if key ~= "data" or self.body == "" then
    return nil
  end
  local data, reason = native.json.decode(self.body)
  if data == nil then
    errors.raise("invalid", "the reply's body is not JSON: %s (read `body` instead)", reason)
  end
  self.data = data
  return data
end

---@param status integer
---@param list string[]
---@param body string
---@return moonpost.HttpResponse
local function new_response(status, list, body)
  local headers = {}
  for index = 1, #list, 2 do
    local name, value = list[index]:lower(), list[index + 1]
    value = value:find "%S" and text.utf8(value) or ""
    headers[name] = headers[name] and headers[name] .. (name == "set-cookie" and "\n" or ", ") .. value or value
  end
  return setmetatable({ status = status, headers = headers, body = body }, Response)
end

---Servers also put charsets and the like in Content-Encoding. The call has had its effect by now, so a label that is
---unknown or wrong leaves the body as it came.
---@param response moonpost.HttpResponse
---@param limit integer
---@return boolean fits
local function inflate(response, limit)
  for label in (response.headers["content-encoding"] or ""):lower():gmatch "[%w-]+" do
    if COMPRESSIONS[label] then
      local body, reason = native.inflate(response.body, limit)
      response.body = body or response.body
      return not (reason and reason:find "more than the limit")
    end
  end
  return true
end

---The start of what a server says with its refusal, for the error and so for the failure record.
---@param call moonpost.HttpRequest
---@param body string
---@return string
local function explanation(call, body)
  local start = request.conceal(call, body:sub(1, 20 * EXPLANATION_BYTES)):gsub("%s+", " "):match "^ ?(.-) ?$"
  local shown = text.clip(start, EXPLANATION_BYTES):gsub(" %(cut from %d+ bytes%)$", "")
  return shown ~= "" and ": " .. text.line(shown) or ""
end

---@param scope moonpost.Scope
---@param call moonpost.HttpRequest
---@return moonpost.HttpWire
local function to_wire(scope, call)
  -- libcurl would add these two by itself.
  local lines = { not call.headers.expect and "Expect:" or nil }
  lines[#lines + 1] = not call.headers["content-type"] and "Content-Type:" or nil
  for _, name in ipairs(text.keys(call.headers)) do
    table.move(call.headers[name], 1, #call.headers[name], #lines + 1, lines)
  end
  local asked = table.concat(call.headers["accept-encoding"] or {}):lower()
  return {
    method = call.method,
    url = call.url,
    headers = lines,
    body = call.body,
    limit = call.limit,
    repeatable = SAFE[call.method] and not scope.step_key or false,
    decodes = (asked:find "%f[%a]br%f[%A]" or asked:find "zstd") ~= nil,
    ca = call.ca or scope.worker:setting "HTTP_CA",
    cert = call.cert,
    key = call.key,
  }
end

---@param call moonpost.HttpRequest
---@param code string
---@param words string
---@param fields table
---@return moonpost.Error
local function failure(call, code, words, fields)
  return errors.new(code, ("HTTP %s to %s: %s"):format(call.method, call.origin, words), fields)
end

---@param scope moonpost.Scope
---@param call moonpost.HttpRequest
---@param deadline number
---@param redirected boolean An earlier exchange of this call has reached a server.
---@return moonpost.HttpResponse?
---@return moonpost.Error?
---@return boolean? unprocessed The server has said so.
local function exchange(scope, call, deadline, redirected)
  local worker = scope.worker
  local pending <close> = effect.new(scope, function(operation)
    return redirected or operation:sent()
  end)
  local wire = to_wire(scope, call)
  local operation = worker.host.http.start(pending.id, wire)
  local code, words, unprocessed
  if pending:wait(operation, deadline - worker.loop.now()) then
    local status, first, second = operation:result()
    local response = status and new_response(status, first, second --[[@as string]])
    if response and (wire.decodes or inflate(response, call.limit)) then
      return response
    elseif response or second == "limit" then
      code, words = "limit", ("the reply is larger than %d bytes (raise `max_size`)"):format(call.limit)
    elseif second == "certificate" then
      code, words = "tls", text.line(first) .. " (for a private CA, name its file in `ca`)"
    else
      code, words, unprocessed = "unavailable", text.line(first), second == "unprocessed"
    end
  else
    local missing = operation:sent() and "no full reply" or "no connection"
    code, words = "timeout", ("%s within %s"):format(missing, duration.format(call.timeout))
  end
  local uncertain = redirected or operation:sent() or nil
  if code == "unavailable" and not uncertain then
    words = effect.excuse_shortage(scope) or words
  end
  return nil, failure(call, code, words, { uncertain = uncertain }), unprocessed
end

---@param response moonpost.HttpResponse
---@param now number Unix seconds.
---@return number? seconds
local function retry_after(response, now)
  local value = (response.status == 429 or response.status == 503) and response.headers["retry-after"]
  if not value then
    return nil
  end
  local seconds = tonumber(value:match "^%d+%.?%d*$" or "")
  local moment = not seconds and native.http_date(value)
  if moment then
    -- The server's own clock is the one that its date refers to.
    seconds = moment - (native.http_date(response.headers.date or "") or now)
  end
  return seconds and math.max(SHORTEST_RETRY_AFTER, math.ceil(math.min(seconds, LONGEST_RETRY_AFTER)))
end

---@param scope moonpost.Scope
---@param call moonpost.HttpRequest
---@return moonpost.HttpResponse?
---@return moonpost.Error?
local function follow(scope, call)
  local _ <close> = scope.worker:service("descriptors"):take(scope)
  local deadline, hops = scope.worker.loop.now() + call.timeout, 0
  while true do
    local response, err, unprocessed
    for _ = 1, UNPROCESSED_TRIES do
      response, err, unprocessed = exchange(scope, call, deadline, hops > 0)
      if not unprocessed then
        break
      end
    end
    scope.uncertain = scope.uncertain or (err and err.uncertain)
    if response and not SAFE[call.method] and (response.status // 100 == 2 or response.status == 303) then
      effect.happened(scope)
    end
    local unsafe_error = response and not SAFE[call.method] and response.status >= 500
    local uncertain = unsafe_error and response and GATEWAY_ERRORS[response.status] or nil
    if uncertain then
      scope.uncertain = true
    elseif unsafe_error then
      scope.server_error = true
    end
    if not response or response.status // 100 == 2 or call.accept[response.status] then
      return response, err
    end
    local status, words = response.status, "status " .. response.status
    local location = REDIRECTS[status] and response.headers.location
    local refusal = location
      and (
        hops == call.redirects and ("`redirects` allows %d"):format(hops) or request.redirect(call, status, location)
      )
    if refusal or not location then
      local why = refusal and ", a redirect that is not followed: " .. refusal or explanation(call, response.body)
      return nil,
        failure(call, "http_status", words .. why, {
          status = status,
          response = response,
          uncertain = uncertain,
          retry_after = retry_after(response, scope.worker.host.time()),
        })
    end
    hops = hops + 1
  end
end

local client = {}

---@param scope moonpost.Scope
---@param call moonpost.HttpRequest
---@return moonpost.HttpResponse?
---@return moonpost.Error?
function client.call(scope, call)
  task.waitable()
  local span <close> = effect.span(scope, "http", call)
  local context = span and span.context or scope.traceparent
  for name, value in pairs(context and trace_context.headers(context, call.headers) or {}) do
    request.default_header(call, name, value)
  end
  local response, err = follow(scope, call)
  if span then
    span:set("http.response.status_code", (response or err or {}).status)
    span:answered(err)
  end
  return response, err
end

return client
