-- What a sender's properties and headers say about its body. Each framework has its own place for that.

local amqp = require("moonpost.native").amqp

---@class moonpost.Labels
---@field media_type? string In lower case, without its parameters.
---@field compression? string As the sender wrote it.
---@field inflatable? boolean That compression is one that we read.
---@field charset? string Absent for UTF-8.
---@field batch? string The format of a batch of Spring's.

local ENCODING_FLAG, HEADERS_FLAG = 0x40, 0x20
local TOO_SHORT_FOR_A_CHARSET = #"application/json"

-- Celery's, Rebus's, and that of NServiceBus's compression package.
local COMPRESSION_HEADERS = { "compression", "rbs2-content-encoding", "Content-Encoding" }
local TYPE_HEADERS = { "rbs2-content-type", "NServiceBus.ContentType" }
local CHARSET = ";%s*[Cc][Hh][Aa][Rr][Ss][Ee][Tt]="

-- Whether we read it. The others are listed so that they are not reported as charsets.
local COMPRESSIONS = {
  gzip = true,
  deflate = true,
  zlib = true,
  br = false,
  brotli = false,
  bz2 = false,
  bzip2 = false,
  lz4 = false,
  lzma = false,
  snappy = false,
  zip = false,
  zstd = false,
}

local UNCHANGED = { ["utf-8"] = true, utf8 = true, binary = true, identity = true, ["7bit"] = true, ["8bit"] = true }

local labels = {}

---A quick look, which spares most messages the decoding of their properties.
---@param properties string Encoded: two bytes of flags, and then the content type's length if there is one.
---@return boolean possible
function labels.may_name_charset(properties)
  local flags, _, length = properties:byte(1, 3)
  if not length or (flags & (ENCODING_FLAG | HEADERS_FLAG) == 0 and length <= TOO_SHORT_FOR_A_CHARSET) then
    return false
  end
  return flags & ENCODING_FLAG ~= 0 or properties:find("=", 1, true) ~= nil
end

---@param word string
---@return boolean? inflatable Nil if the word names no compression.
local function compression_of(word)
  return COMPRESSIONS[word:lower():gsub("^application/", ""):gsub("^x%-", "")]
end

---@param properties string Encoded.
---@return moonpost.Labels
function labels.read(properties)
  local decoded = amqp.decode_properties(properties, false, 255) or {}
  local headers, found, charset = decoded.headers or {}, {}, nil
  -- Spring puts both in one property, as "gzip:UTF-8" or "gzip, UTF-8".
  for word in (decoded.content_encoding or ""):gmatch "[^%s,:]+" do
    if not found.compression and compression_of(word) ~= nil then
      found.compression = word
    else
      charset = charset or not UNCHANGED[word:lower()] and word or nil
    end
  end
  for _, name in ipairs(COMPRESSION_HEADERS) do
    local word = headers[name]
    found.compression = found.compression or type(word) == "string" and compression_of(word) ~= nil and word or nil
  end
  found.inflatable = found.compression and compression_of(found.compression)
  local content_type = headers[TYPE_HEADERS[1]] or headers[TYPE_HEADERS[2]] or decoded.content_type
  if type(content_type) == "string" then
    found.media_type = content_type:lower():match "^%s*([^%s;]+)"
    charset = content_type:match(CHARSET .. '"?([^%s;"]+)') or charset
  end
  found.charset = charset and not UNCHANGED[charset:lower()] and charset or nil
  found.batch = type(headers.springBatchFormat) == "string" and headers.springBatchFormat or nil
  return found
end

---The properties less all that they say of a compression or a charset, for a new body that is plain UTF-8.
---@param properties string Encoded.
---@return string
function labels.of_plain_text(properties)
  local found, decoded = labels.read(properties), amqp.decode_properties(properties, true, 255)
  if not (decoded and (found.compression or found.charset)) then
    return properties
  end
  local headers = decoded.headers or {}
  for _, name in ipairs(COMPRESSION_HEADERS) do
    if type(headers[name]) == "string" and compression_of(headers[name]) ~= nil then
      headers[name] = nil
    end
  end
  local function in_utf8(content_type)
    return type(content_type) == "string" and content_type:gsub(CHARSET .. '"?[^%s;"]+"?', "; charset=utf-8")
      or content_type
  end
  for _, name in ipairs(TYPE_HEADERS) do
    headers[name] = in_utf8(headers[name])
  end
  decoded.content_type, decoded.content_encoding = in_utf8(decoded.content_type), nil
  return amqp.encode_properties(decoded, 255) or properties
end

return labels
