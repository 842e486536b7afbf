-- Reads the data in a message's body, whoever sent it. It goes by the sender's labels, and guesses nothing.

local labels = require "moonpost.message.labels"
local native = require "moonpost.native"
local text = require "moonpost.text"

local json, decode_body = native.json, native.json.decode_body

local MAX_BATCH = 10000

local ADVICE = {
  ["application/x-java-serialized-object"] = "Java objects: send JSON, with Jackson2JsonMessageConverter",
  ["application/x-python-serialize"] = "a pickle: send JSON",
  ["application/vnd.php.serialized"] = "serialised PHP: send JSON",
}

local content = {}

---@param body string
---@param found moonpost.Labels
---@param limit integer
---@return string? bytes
---@return string? reason
local function inflated(body, found, limit)
  if not found.compression then
    return body
  end
  local bytes, reason = nil, "only gzip and deflate are read" ---@type string?, string?
  if found.inflatable then
    bytes, reason = native.inflate(body, limit)
  end
  return bytes, not bytes and ("the body is labelled %s, but %s"):format(text.quote(found.compression), reason) or nil
end

---@param bytes string
---@param charset? string
---@param limit integer
---@return string? text
---@return string? reason
local function converted(bytes, charset, limit)
  if not charset then
    return bytes
  end
  local result, reason = nil, "no such charset is known" ---@type string?, string?
  -- iconv would take options after a slash, and a name without a letter or digit for the locale's charset.
  if charset:find "^%w[%w_.+-]*$" then
    result, reason = native.to_utf8(bytes, charset, limit)
  end
  return result, not result and ("the body is labelled %s, but %s"):format(text.quote(charset), reason) or nil
end

---@param written string
---@param reason string
---@param media_type? string
---@return string
local function not_json(written, reason, media_type)
  reason = written == "" and "it is empty" or reason
  if not media_type or media_type:find "json$" then
    return "the body is not JSON: " .. reason
  end
  local advice = ADVICE[media_type] or "send JSON, or give the consumer a `decode` function"
  return ("the body is not JSON: %s; its content type is %s (%s)"):format(reason, text.quote(media_type), advice)
end

---Each message of a batch of Spring's follows its length, in four bytes.
---@param bytes string
---@param found moonpost.Labels
---@param limits moonpost.Limits
---@param exact? boolean
---@return any[]? list
---@return string? reason
local function batch_of(bytes, found, limits, exact)
  if found.batch ~= "lengthHeader4" then
    return nil, ('the body is a batch of format %s, and only "lengthHeader4" is read'):format(text.quote(found.batch))
  end
  local list, at, size = json.array {}, 1, 0
  while at <= #bytes do
    local whole, part, following = pcall(string.unpack, ">s4", bytes, at)
    if not whole then
      return nil, ("the batch is cut off in message %d"):format(#list + 1)
    elseif #list == MAX_BATCH then
      return nil, ("the batch has more than %d messages"):format(MAX_BATCH)
    end
    local written, reason = converted(part, found.charset, limits.body)
    local data
    if written then
      data, reason = json.decode(written, limits.nesting, exact)
      size, reason = size + #written, reason and not_json(written, reason, found.media_type)
    end
    if reason then
      return nil, ("message %d of the batch: %s"):format(#list + 1, reason)
    elseif size > limits.body then
      return nil, ("as UTF-8 the batch takes more than the limit of %d bytes"):format(limits.body)
    end
    list[#list + 1], at = data, following
  end
  return list
end

---The body inflated and in UTF-8, as far as its labels say that it is not. A batch is only inflated.
---@param body string
---@param properties string Encoded.
---@param limits moonpost.Limits
---@return string? content
---@return string? reason
function content.unpack(body, properties, limits)
  local found = labels.read(properties)
  local bytes, reason = inflated(body, found, limits.body)
  if not bytes then
    return nil, reason
  end
  return converted(bytes, not found.batch and found.charset or nil, limits.body)
end

---The body is taken as JSON whatever its content type, since Spring labels a String `text/plain` even if it is JSON.
---@param body string
---@param properties string Encoded.
---@param limits moonpost.Limits
---@param exact? boolean Keep the digits of numbers.
---@return any data
---@return string? reason
function content.decode(body, properties, limits, exact)
  local data, reason, beyond_ascii = decode_body(body, limits.nesting, exact)
  -- A body that parses is neither compressed nor a batch. Only a charset can change it, and only beyond ASCII.
  if not (reason or beyond_ascii and labels.may_name_charset(properties)) then
    return data
  end
  local found = labels.read(properties)
  if not reason and not found.charset then
    return data
  end
  local bytes, defect = inflated(body, found, limits.body)
  if bytes and found.batch then
    return batch_of(bytes, found, limits, exact)
  elseif bytes then
    bytes, defect = converted(bytes, found.charset, limits.body)
  end
  if not bytes then
    return nil, defect
  elseif bytes ~= body then
    data, reason = json.decode(bytes, limits.nesting, exact)
  end
  return data, reason and not_json(bytes, reason, found.media_type)
end

return content
