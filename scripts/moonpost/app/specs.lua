-- Runs an app's specs before a reload, in a process of their own so that the loop goes on.

local Child = require "moonpost.async.child"
local errors = require "moonpost.errors"
local text = require "moonpost.text"

local TIMEOUT_SECONDS, REPORT_BYTES = 300, 3000

local specs = {}

---@param worker moonpost.Worker
---@param folder string
---@return moonpost.Error? err Why the code should not be taken.
function specs.run(worker, folder)
  local argv = { worker.host.system.executable, "test", "--output", "plainTerminal" }
  local result, err = Child.run(worker.loop, { argv = argv, cwd = folder, timeout = TIMEOUT_SECONDS })
  if result and result.status ~= 0 then
    local report = (result.stdout .. result.stderr):gsub("\n%s*\n", "\n"):match "^%s*(.-)%s*$"
    return errors.new("specs", "the specs failed:\n" .. text.clip(report, REPORT_BYTES))
  end
  return err
end

return specs
