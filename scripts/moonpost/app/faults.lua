-- Says what went wrong in users' code and where, without Moonpost's own frames.

local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local text = require "moonpost.text"

local MAX_TEXT, MAX_FRAMES, MAX_DEPTH = 2000, 8, 100

---@class moonpost.Fault
---@field value any What was raised.
---@field text string Bounded, valid UTF-8, and headed by the user's file and line.
---@field trace string[] The user's frames, innermost first.

local Fault = {}

local faults = {}

---How the source name of each of our modules begins.
faults.OUR_SOURCES = debug.getinfo(1, "S").source:match "^(.*)app/faults%.lua$"

---Puts any value into bounded words. It may run the value's `__tostring`.
---@param value any
---@return string
function faults.describe(value)
  local kind, words = type(value), nil
  local meta = debug.getmetatable(value)
  if kind == "string" then
    words = value
  elseif kind == "table" and not (meta and rawget(meta, "__tostring")) then
    words = type(rawget(value, "message")) == "string" and value.message or json.encode(value)
  elseif value ~= nil then
    local ok, result = pcall(tostring, value)
    words = ok and result or nil
  end
  return text.clip(words or ("error with a value of type " .. kind), MAX_TEXT)
end

---@param thread thread
---@param value any
---@return moonpost.Fault
function faults.at(thread, value)
  local trace, shown = {}, value
  -- A run that ends at a wait has not failed, and nobody asks where that was.
  for level = 0, errors.is(value) and value.code == "waiting" and -1 or MAX_DEPTH do
    local frame = debug.getinfo(thread, level, "Sl")
    if not frame or #trace == MAX_FRAMES then
      break
    elseif frame.currentline > 0 and not text.starts(frame.source, faults.OUR_SOURCES) then
      trace[#trace + 1] = (frame.source:match "^@(.*)" or frame.short_src) .. ":" .. frame.currentline
    elseif type(shown) == "string" and not trace[1] then
      -- A wrong argument can make Lua itself raise in our code, which is no place to send the user to.
      local place = ("%s:%d: "):format(frame.short_src, frame.currentline)
      shown = text.starts(shown, place) and shown:sub(#place + 1) or shown
    end
  end
  local words = faults.describe(trace[1] and shown or value)
  if trace[1] and (errors.is(value) or not words:find "^[^\n]-:%d+: ") then
    words = text.clip(trace[1], MAX_TEXT) .. ": " .. words
  end
  return setmetatable({ value = value, text = words, trace = trace }, Fault)
end

---Where errors were first raised that we have caught and raised again. A weak table would never let go of a string, so
---such an error is kept under its coroutine.
---@type table<any, moonpost.Fault>
local origins = setmetatable({}, { __mode = "k" })

---The message handler for an `xpcall` of ours that will raise the same value again.
---@param value any
---@return any value
function faults.keep(value)
  local thread = coroutine.running()
  local key = type(value) == "table" and value or thread
  if not (origins[key] and rawequal(origins[key].value, value)) then
    origins[key] = faults.at(thread, value)
  end
  return value
end

---The message handler for `xpcall`.
---@param value any
---@return moonpost.Fault
function faults.caught(value)
  local thread = coroutine.running()
  local key = type(value) == "table" and value or thread
  local origin = origins[key]
  origins[key] = nil
  return origin and rawequal(origin.value, value) and origin or faults.at(thread, value)
end

---A fault without a place: a returned failure, or a lack of memory, for which Lua calls no message handler.
---@param value any
---@return moonpost.Fault
function faults.fault(value)
  if rawequal(getmetatable(value), Fault) then
    return value
  end
  local words = value == "not enough memory" and "not enough memory: the Lua memory limit (limits.memory) was reached"
  return setmetatable({ value = value, text = words or faults.describe(value), trace = {} }, Fault)
end

---@param fault moonpost.Fault
---@return boolean memory Whether it is a lack of memory.
function faults.is_memory(fault)
  local value = fault.value
  return value == "not enough memory" or (errors.is(value) and value.code == "memory")
end

---How a handler or hook ended, given what `guard.call` returned. It fails by raising, or with `nil, err` or `false`.
---@param ok boolean
---@param first any
---@param second any
---@return moonpost.Fault? fault
function faults.outcome(ok, first, second)
  if not ok then
    return first
  elseif first == false or (first == nil and second ~= nil) then
    return faults.fault(second == nil and "it returned false" or second)
  end
end

return faults
