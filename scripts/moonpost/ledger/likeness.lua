-- Tells which failures have the same cause.

local text = require "moonpost.text"

local MAX_CAUSE = 160
local BEFORE_STATUS = { http = true, smtp = true, status = true, code = true, error = true, answered = true }

---An error with what varies from message to message taken out: its place in the file stays.
---@param reason string
---@return string
local function likeness(reason)
  local line = reason:match "^[^\n]*":sub(1, 4 * MAX_CAUSE)
  local place, rest = line:match "^(.-:%d+: )(.*)$"
  local has_status, before = line:find "HTTP" or line:find "SMTP" or line:find "status", ""
  rest = (rest or line):gsub("[%w._%%+-]+@[%w.-]+", "#"):gsub("([^%w_-]*)([%w_-]+)", function(gap, word)
    -- Status 404 is another cause than status 503, but order 404 is the same cause as order 503.
    local is_status = has_status and word:find "^[45]%d%d$" and (gap:find ": $" or BEFORE_STATUS[before:lower()])
    before = word
    return word:find "%d" and not is_status and gap .. "#" or nil
  end)
  return text.utf8(((place or "") .. rest):sub(1, MAX_CAUSE))
end

return likeness
