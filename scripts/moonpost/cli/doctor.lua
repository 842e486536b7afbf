-- `moonpost doctor`.

local common = require "moonpost.cli.common"
local doctor = require "moonpost.operations.doctor"
local errors = require "moonpost.errors"
local output = require "moonpost.cli.output"
local text = require "moonpost.text"

---@param loop moonpost.Loop
---@param args table
---@return moonpost.Finding[]
local function examine(loop, args)
  local worker <close> = common.open(loop, args)
  return doctor.examine(worker)
end

---@type moonpost.Command
return {
  define = common.define,
  run = function(loop, args)
    local ok, findings = pcall(examine, loop, args)
    if not ok then
      local message = errors.is(findings) and text.utf8(tostring(findings)) or error(findings, 0)
      findings =
        { { level = "fail", check = "app", message = message, advice = "mend that, and run the doctor again" } }
    end
    local rows, counts = {}, { ok = 0, note = 0, warn = 0, fail = 0 }
    for _, finding in ipairs(findings) do
      counts[finding.level] = counts[finding.level] + 1
      rows[#rows + 1] = { finding.level == "ok" and "ok" or finding.level:upper(), finding.message }
      rows[#rows + 1] = finding.advice and { "", "-> " .. finding.advice }
    end
    if args.json then
      output.json { ok = counts.fail == 0, findings = findings }
    else
      output.table(rows)
      io.stdout:write "\n"
      output.line("%s, %s", output.count(counts.fail, "failure"), output.count(counts.warn, "warning"))
    end
    return counts.fail == 0 and 0 or 1
  end,
}
