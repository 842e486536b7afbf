-- The replies of the HTTP side, and the headers that keep a browser from taking them for anything else.

local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local text = require "moonpost.text"

local STATUS = { invalid = 400, limit = 400, missing = 404, conflict = 409, internal = 500 }
local POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
  .. "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

---@class moonpost.Reply
---@field status integer
---@field headers table<string, string>
---@field body string

local reply = {}

---@param status integer
---@param content_type string
---@param body string
---@return moonpost.Reply
function reply.bytes(status, content_type, body)
  local headers = {
    ["Content-Type"] = content_type,
    ["Cache-Control"] = "no-store",
    ["Content-Security-Policy"] = POLICY,
    ["Cross-Origin-Resource-Policy"] = "same-origin",
    ["X-Content-Type-Options"] = "nosniff",
    ["X-Frame-Options"] = "DENY",
  }
  return { status = status, headers = headers, body = body }
end

---@param value table Its texts must be UTF-8.
---@param status? integer
---@return moonpost.Reply
function reply.json(value, status)
  return reply.bytes(status or 200, "application/json", assert(json.encode(value, 300)) .. "\n")
end

---Raises an error that is answered with this status.
---@param status integer
---@param code string
---@param format string
---@param ... any
function reply.refuse(status, code, format, ...)
  error(errors.new(code, format:format(...), { status = status }), 0)
end

---Raises the error for a method that is not served.
---@param subject string
---@param allow string The methods that are.
---@return any never
---@return any never
function reply.wrong_method(subject, allow)
  error(errors.new("invalid", ("%s takes %s"):format(subject, allow), { status = 405, allow = allow }), 0)
end

---@param err moonpost.Error One without a status of its own is the caller's fault, or else a server's.
---@return moonpost.Reply
function reply.error(err)
  local status = err.status or STATUS[err.code] or 503
  local shown =
    { code = err.code, message = text.utf8(err.message), id = err.id and text.utf8(err.id), uncertain = err.uncertain }
  local answer = reply.json({ error = shown }, status)
  answer.headers.Allow = err.allow
  answer.headers["WWW-Authenticate"] = status == 401 and 'Bearer realm="moonpost"' or nil
  if status == 503 then
    answer.headers["Retry-After"], answer.headers.Connection = "1", "close"
  end
  return answer
end

return reply
