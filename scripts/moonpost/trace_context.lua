-- The place in a trace that a message or a call passes on: W3C's `traceparent`, `tracestate` and `baggage`.
--
-- It is one string, so that passing it on allocates nothing: the traceparent alone, or else the three on a line each.

local is_traceparent = require("moonpost.native").is_traceparent

local SIZE, MAX_STATE, MAX_BAGGAGE = 55, 512, 8192
-- Stands in where baggage comes without a trace. W3C reserves its ids as invalid.
local NOWHERE = ("00-%s-%s-00"):format(("0"):rep(32), ("0"):rep(16))

---@alias moonpost.TraceContext string

local trace_context = { SIZE = SIZE, NOWHERE = NOWHERE }

---A later version starts as version 00 does, and is read as that.
---@param value any
---@return string?
local function parent_of(value)
  if type(value) ~= "string" then
    return nil
  end
  local later = not value:find "^00" and not value:find "^ff" and (#value == SIZE or value:byte(SIZE + 1) == 45)
  value = later and value:find "^%x%x" and "00" .. value:sub(3, SIZE) or value
  return is_traceparent(value) and value or nil
end

---@param value any
---@param limit integer
---@return string list The entries that fit whole. Nothing, if it has what no HTTP header can hold.
local function list_of(value, limit)
  if type(value) ~= "string" then
    return ""
  end
  value = #value > limit and (value:sub(1, limit + 1):match "^(.*)," or "") or value
  return value:find "[^\t -~]" and "" or value
end

---@param headers table<string, any> Of a message, or of an HTTP request.
---@return moonpost.TraceContext?
function trace_context.read(headers)
  local parent = headers.traceparent and parent_of(headers.traceparent)
  if not (headers.tracestate or headers.baggage) then
    return parent or nil
  end
  local state, baggage = parent and list_of(headers.tracestate, MAX_STATE) or "", list_of(headers.baggage, MAX_BAGGAGE)
  if state == "" and baggage == "" then
    return parent or nil
  end
  return ("%s\n%s\n%s"):format(parent or NOWHERE, state, baggage)
end

---@param context moonpost.TraceContext
---@param own? table<string, any> The headers that the user has set. Our `tracestate` does not go with their parent.
---@return { traceparent: string?, tracestate: string?, baggage: string? }
function trace_context.headers(context, own)
  local parent, state, baggage = context:sub(1, SIZE), context:match("^\n(.-)\n(.*)$", SIZE + 1)
  return {
    traceparent = parent ~= NOWHERE and parent or nil,
    tracestate = state ~= "" and not (own and own.traceparent) and state or nil,
    baggage = baggage ~= "" and baggage or nil,
  }
end

---@param context moonpost.TraceContext?
---@return string? id Of its trace, in hex.
function trace_context.id(context)
  return context and context:sub(1, SIZE) ~= NOWHERE and context:sub(4, 35) or nil
end

return trace_context
