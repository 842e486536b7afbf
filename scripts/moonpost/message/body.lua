-- Reads the data in a message's body, whoever sent it.

local native = require "moonpost.native"

local amqp, json = native.amqp, native.json
local GZIP, JAVA = "\x1F\x8B", "\xAC\xED"

local content = {}

---The body is taken as JSON whatever its content type, since Spring labels a String `text/plain` even if it is JSON.
---@param body string
---@param properties string Encoded.
---@param limits moonpost.Limits
---@return any data
---@return string? reason
function content.decode(body, properties, limits)
  local data, reason = json.decode(body, limits.nesting)
  if reason and body:sub(1, 2) == GZIP then
    local encoding = (amqp.decode_properties(properties, false, 255) or {}).content_encoding
    if not (encoding or ""):lower():find "^gzip" then
      return nil, 'the body is gzip data, but its `content_encoding` does not say "gzip"'
    end
    local inflated, defect = native.gunzip(body, limits.body)
    if not inflated then
      return nil, ("the gzip body cannot be inflated within limits.body: %s"):format(defect)
    end
    body, data, reason = inflated, json.decode(inflated, limits.nesting)
  end
  if not reason then
    return data
  elseif body:sub(1, 2) == JAVA then
    return nil, "the body is a serialised Java object (make the sender use JSON, with Jackson2JsonMessageConverter)"
  end
  return nil, "the body is not JSON: " .. (body == "" and "it is empty" or reason)
end

return content
