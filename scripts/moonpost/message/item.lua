-- An item of a gather: the header that marks it as one, and the outcome that goes back.

local native = require "moonpost.native"
local text = require "moonpost.text"

local MAX_REASON, MARK = 300, "^(%S+) ([^%s:@]+) (%x+) (%d+)$"

---Which gather an item belongs to.
---@class moonpost.ItemMark
---@field app string
---@field consumer string
---@field digest string
---@field token string
---@field index integer

local Item = {}

---@param mark moonpost.ItemMark
---@return string header
function Item.write_mark(mark)
  return ("%s %s %s %d"):format(mark.app, mark.consumer, native.hex(mark.digest .. mark.token), mark.index)
end

---@param header any It comes from outside this process.
---@param app_name string
---@return moonpost.ItemMark? mark Nil unless it is an item of this app's.
function Item.read_mark(header, app_name)
  local app, consumer, digits, index = (type(header) == "string" and header or ""):match(MARK)
  if not (app == app_name and #digits == 36 and #index <= 6) then
    return nil
  end
  local bytes = digits:gsub("..", function(pair)
    return string.char(tonumber(pair, 16))
  end)
  return { app = app, consumer = consumer, digest = bytes:sub(1, 14), token = bytes:sub(15), index = tonumber(index) }
end

---@param reply? string As JSON.
---@return string outcome
function Item.done(reply)
  return "d" .. (reply or "null")
end

---@param reason string
---@return string outcome
function Item.failed(reason)
  return "f" .. text.clip(reason, MAX_REASON)
end

---@param outcome string
---@return string? reply As JSON, if the item is done.
---@return string? reason If it has failed.
function Item.read_outcome(outcome)
  if outcome:sub(1, 1) == "d" then
    return outcome:sub(2)
  end
  return nil, outcome:sub(2)
end

return Item
