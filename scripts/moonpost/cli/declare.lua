-- `moonpost declare`: creates the whole topology, wait queues included, ahead of a deployment.

local Topology = require "moonpost.worker.topology"
local common = require "moonpost.cli.common"
local errors = require "moonpost.errors"
local output = require "moonpost.cli.output"

---@type moonpost.Command
return {
  define = common.define,
  run = function(loop, args)
    local worker <close> = common.open(loop, args)
    local plan, titles = Topology.plan(worker.app, true), {}
    errors.check(worker.topology:apply(plan, true))
    for index, declaration in ipairs(plan) do
      titles[index] = declaration.title
    end
    if args.json then
      return output.json { declared = titles }
    end
    for _, title in ipairs(titles) do
      output.line("declared %s", title)
    end
  end,
}
