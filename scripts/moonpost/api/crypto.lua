-- `moonpost.crypto`: what it takes to check and to make signatures. It needs no running app, so specs can use it too.
--
-- Any argument may be a secret or a signature, so no error quotes one.

local errors = require "moonpost.errors"
local native = require "moonpost.native"
local task = require "moonpost.async.task"
local text = require "moonpost.text"

local MOST_RANDOM = 1 << 20
local URL_SAFE = { ["-"] = "+", _ = "/" }

---@class moonpost.Crypto
local crypto = {}

---@param name string
---@param what string
---@param value any
---@return string
local function bytes_of(name, what, value)
  return type(value) == "string" and value
    or errors.raise("invalid", "crypto.%s: the %s must be a string, not %s", name, what, type(value))
end

---@param name "digest"|"hmac"
---@param algorithm any
---@param ... string
---@return string
local function hash(name, algorithm, ...)
  return bytes_of(name, "algorithm", algorithm):find "^[%w/-]+$" and native.crypto[name](algorithm, ...)
    or errors.raise("invalid", 'crypto.%s: the first argument names no digest that OpenSSL has (try "sha256")', name)
end

---@param algorithm string Such as "sha256", "sha512" or "sha1".
---@param data string
---@return string bytes
function crypto.digest(algorithm, data)
  return hash("digest", algorithm, bytes_of("digest", "data", data))
end

---@param algorithm string Such as "sha256", "sha512" or "sha1".
---@param key string
---@param data string
---@return string bytes
function crypto.hmac(algorithm, key, data)
  return hash("hmac", algorithm, bytes_of("hmac", "key", key), bytes_of("hmac", "data", data))
end

---Compares in a time that depends only on the lengths. Nil, as of a header that is missing, equals nothing.
---@param a string?
---@param b string?
---@return boolean
function crypto.equal(a, b)
  return a ~= nil and b ~= nil and native.crypto.equal(bytes_of("equal", "value", a), bytes_of("equal", "value", b))
end

---@param bytes string
---@return string digits In lower case.
function crypto.hex(bytes)
  return native.hex(bytes_of("hex", "data", bytes))
end

---@param digits string In either case.
---@return string bytes
function crypto.unhex(digits)
  if #bytes_of("unhex", "text", digits) % 2 == 1 or digits:find "%X" then
    errors.raise("invalid", "crypto.unhex: the text is not pairs of hex digits")
  end
  return text.unhex(digits)
end

---@param bytes string
---@return string
function crypto.base64(bytes)
  return native.base64(bytes_of("base64", "data", bytes))
end

---@param encoded string In the standard or the URL-safe alphabet, with or without padding.
---@return string bytes
function crypto.unbase64(encoded)
  local plain = bytes_of("unbase64", "text", encoded):gsub("==?$", ""):gsub("[_-]", URL_SAFE)
  return not plain:find "[^%w+/]" and #plain % 4 ~= 1 and native.crypto.unbase64(plain .. ("="):rep(-#plain % 4))
    or errors.raise("invalid", "crypto.unbase64: the text is not base64")
end

---In the test kit they follow the seed, so that a run can be repeated.
---@param count integer
---@return string bytes
function crypto.random(count)
  local whole = type(count) == "number" and math.tointeger(count)
  if not whole or whole < 0 or whole > MOST_RANDOM then
    return errors.raise("invalid", "crypto.random: the count must be a whole number from 0 to %d", MOST_RANDOM)
  end
  local owner = task.current()
  if owner and not owner.loop.host.system then
    return owner.loop.host.random(whole)
  end
  local bytes, reason = native.crypto.random(whole)
  return bytes or errors.raise("unavailable", "crypto.random: %s", reason)
end

return crypto
