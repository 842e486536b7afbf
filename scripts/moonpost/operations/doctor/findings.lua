-- A list of what the doctor found.

local text = require "moonpost.text"

---@class moonpost.Finding
---@field level "ok"|"note"|"warn"|"fail"
---@field check string
---@field message string
---@field advice? string How to mend it.

---@class moonpost.Findings
---@field [integer] moonpost.Finding
local Findings = {}
Findings.__index = Findings

---@return moonpost.Findings
function Findings.new()
  return setmetatable({}, Findings)
end

---The same finding is kept once, since several partitions can be on one server.
---@param level "ok"|"note"|"warn"|"fail"
---@param check string
---@param message string
---@param advice? string
function Findings:add(level, check, message, advice)
  message = text.utf8(message)
  for _, finding in ipairs(self) do
    if finding.message == message then
      return
    end
  end
  self[#self + 1] = { level = level, check = check, message = message, advice = advice }
end

---@param server string
---@param version any
---@param major integer
---@param minor integer
function Findings:version(server, version, major, minor)
  local found_major, found_minor = tostring(version):match "^(%d+)%.(%d+)"
  local message = ("%s is version %s"):format(server, tostring(version))
  if found_major and found_major * 1000 + found_minor < major * 1000 + minor then
    self:add("fail", "version", message, ("upgrade it to %d.%d or later"):format(major, minor))
  else
    self:add("ok", "version", message)
  end
end

return Findings
