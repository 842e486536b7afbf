-- POST /api/send/ROUTE: the request's body, byte for byte, becomes a message.

local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local outgoing = require "moonpost.message.outgoing"
local reply = require "moonpost.admin.reply"
local text = require "moonpost.text"
local trace_context = require "moonpost.trace_context"

local PARAMETERS = { delay = "text", at = "number", wait = "text", header = "list", key = "text" }

---`curl -d` and its like call every body a form, so that type says nothing. What claims or looks to be JSON is
---checked here, where the sender can still mend it.
---@param request moonpost.Request
---@param nesting integer
---@return moonpost.Properties
local function properties_of(request, nesting)
  ---@type string?, string?
  local declared, encoding = request.headers["content-type"], request.headers["content-encoding"]
  local kind = (declared or ""):lower():match "^[^;%s]*"
  if kind == "" or kind == "application/x-www-form-urlencoded" then
    local looks_like_json = request.body:find("^%s*[{[]", text.starts(request.body, "\xEF\xBB\xBF") and 4 or 1)
    kind = looks_like_json and "application/json" or ""
    declared = looks_like_json and kind or nil
  end
  if kind:find "[/+]json$" and not encoding then
    local _, reason = json.decode(request.body, nesting, true)
    if reason then
      errors.raise("invalid", "the body is not JSON: %s (mend it, or name another Content-Type)", reason)
    end
  end
  return { content_type = declared, content_encoding = encoding }
end

---@param written string[]?
---@return table<string, string>?
local function headers_of(written)
  local headers = {}
  for _, header in ipairs(written or {}) do
    local name, value = header:match "^([^=]+)=(.*)$"
    headers[name or errors.raise("invalid", "header takes NAME=VALUE, not %s", text.quote(header))] = value
  end
  return written and headers
end

---@type moonpost.Answer
return function(admin, request, route)
  local worker, given, id = admin.worker, request:parameters(PARAMETERS), request.headers["idempotency-key"]
  local app = worker.app
  if not app.routes[route] then
    errors.raise("missing", "unknown route %s (%s)", text.quote(route), text.suggest(route, app.routes))
  elseif request.body == "" then
    errors.raise("invalid", "there is no data to send (give the message as the request's body)")
  elseif id and not utf8.len(id) then
    errors.raise("invalid", "the Idempotency-Key must be UTF-8")
  end
  local options = { id = id, delay = given.delay, at = given.at, wait = given.wait, headers = headers_of(given.header) }
  options.key, options.properties = given.key, properties_of(request, app.limits.nesting)
  local envelope = outgoing.envelope(worker, app, route, request.body, options, trace_context.read(request.headers))
  local _, err = worker.producer:send(envelope, given.wait ~= nil)
  if err then
    error(errors.new(err.code, err.message, { status = 503, id = envelope.id, uncertain = err.uncertain }), 0)
  end
  return reply.json({ id = envelope.id }, 202)
end
