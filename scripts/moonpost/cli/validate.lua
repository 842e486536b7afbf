-- `moonpost validate`: loads the app as a worker would, and touches no server.

local common = require "moonpost.cli.common"
local errors = require "moonpost.errors"
local json = require("moonpost.native").json
local output = require "moonpost.cli.output"
local text = require "moonpost.text"

---@type moonpost.Command
return {
  define = common.define,
  run = function(loop, args)
    local ok, worker = pcall(common.load, loop, args)
    if not ok then
      if args.json and errors.is(worker) then
        output.json { valid = false, error = text.utf8(tostring(worker)) }
      end
      error(worker, 0)
    end
    local report, parts = {}, {}
    report.valid, report.app = true, worker.app.name
    for _, kind in ipairs { "route", "consumer", "timer", "webhook", "table" } do
      local names = json.array(text.keys(worker.app[kind .. "s"]))
      report[kind .. "s"], parts[#parts + 1] = names, (names[1] or #parts < 2) and output.count(#names, kind) or nil
    end
    if args.json then
      output.json(report)
    else
      output.line("%s is valid: app %s has %s", args.app, report.app, table.concat(parts, ", "))
    end
  end,
}
