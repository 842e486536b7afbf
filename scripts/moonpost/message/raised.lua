-- What is kept of a message's last error beside its text: where it was raised, by which release, and of what kind it is.
-- The ledger holds it as JSON until the notice takes it to the failed store.

local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local text = require "moonpost.text"

local MAX_FRAMES, MAX_FRAME, MAX_NAME, MAX_CODE = 8, 200, 200, 40
local CODES = { "code", "status", "sqlstate", "errno" }
-- These say how the attempt was ended, and not what went wrong.
local VERDICTS = { rejected = true, retry = true, uncertain = true }

---@class moonpost.Raised
---@field stack string[] The app's own frames as "file:line", innermost first.
---@field release? string
---@field kind? string The error's code, status and SQL state, as far as it has them.
---@field cause? string What the handler has called it.

local Raised = {}

---@param value any
---@param limit integer
---@return string?
local function words(value, limit)
  value = math.type(value) == "integer" and tostring(value) or value
  return type(value) == "string" and value ~= "" and text.utf8(value:sub(1, limit)) or nil
end

---It runs none of the app's code, whatever was raised.
---@param value any What was raised, or returned as an error.
---@param trace string[]
---@param release string
---@return string encoded
function Raised.write(value, trace, release)
  if errors.is(value) and VERDICTS[rawget(value, "code")] then
    value = rawget(value, "reason")
  end
  local err, codes, stack = type(value) == "table" and value or {}, {}, json.array {}
  for _, name in ipairs(CODES) do
    codes[#codes + 1] = words(rawget(err, name), MAX_CODE)
  end
  for index, frame in ipairs(trace) do
    stack[index] = words(frame, MAX_FRAME)
  end
  return assert(json.encode {
    stack = stack,
    release = text.utf8(release),
    kind = codes[1] and table.concat(codes, " "),
    cause = words(rawget(err, "cause"), MAX_NAME),
  })
end

---@param encoded? string It comes from outside this process. Release 0.1.0 wrote none.
---@return moonpost.Raised
function Raised.read(encoded)
  local given = encoded and json.decode(encoded)
  given = type(given) == "table" and given or {}
  local stack = json.array {}
  for index = 1, type(given.stack) == "table" and MAX_FRAMES or 0 do
    stack[#stack + 1] = words(given.stack[index], MAX_FRAME)
  end
  return {
    stack = stack,
    release = words(given.release, MAX_FRAME),
    kind = words(given.kind, MAX_NAME),
    cause = words(given.cause, MAX_NAME),
  }
end

return Raised
