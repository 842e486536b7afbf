-- `moonpost.json`.

local errors = require "moonpost.errors"
local native = require("moonpost.native").json

local json = {}

---Stands for null in an array. A null field reads as nil, and is written again when its table is encoded.
json.null = native.null

---Marks a table as an array, so that an empty one is written as `[]`.
json.array = native.array

---@param value any
---@return string
function json.encode(value)
  local encoded, reason = native.encode(value)
  return encoded or errors.raise("invalid", "json.encode: %s", reason)
end

---@param text string
---@param options? { numbers?: "exact" } Gives a number that is no 64-bit integer as a string of its digits.
---@return any
function json.decode(text, options)
  local value, reason = native.decode(text, nil, type(options) == "table" and options.numbers == "exact")
  if reason then
    errors.raise("invalid", "json.decode: %s", reason)
  end
  return value
end

return json
