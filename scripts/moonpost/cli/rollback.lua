-- `moonpost rollback`. Like `reload`, it needs nothing of the app but the name.

local fleet = require "moonpost.operations.fleet"
local json = require("moonpost.native").json
local output = require "moonpost.cli.output"
local reload = require "moonpost.cli.reload"

local rollback = { define = reload.define_app }

---@param loop moonpost.Loop
---@param args table
---@return integer status
function rollback.run(loop, args)
  local worker <close> = reload.reach(loop, args)
  local answers, silent, of_canary = fleet.rollback(worker)
  local refused = 0
  for _, answer in ipairs(answers) do
    refused = refused + (answer.ok and 0 or 1)
  end
  if args.json then
    output.json(json.array(answers))
  else
    output.releases(answers, silent)
    if of_canary or refused < #answers then
      local done = of_canary and "The canary is dropped. " or ""
      output.line("%sThe files are unchanged: put the old ones back before a worker starts or reloads.", done)
    end
  end
  return refused > 0 and 1 or 0
end

return rollback
