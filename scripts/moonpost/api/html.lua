-- `moonpost.html`: keeps users' text from becoming markup.

local errors = require "moonpost.errors"
local text = require "moonpost.text"

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;", ["'"] = "&#39;" }

---@class moonpost.Html
local html = {}

---Makes a value safe between tags and inside a quoted attribute.
---@param value string|number
---@return string
function html.escape(value)
  if type(value) ~= "string" and type(value) ~= "number" then
    errors.raise("invalid", "html.escape takes a string or a number, not %s", text.quote(value))
  end
  return (tostring(value):gsub("[&<>\"']", ENTITIES))
end

return html
