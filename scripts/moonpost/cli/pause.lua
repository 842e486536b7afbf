-- `moonpost pause`, and the making of its twin `moonpost resume`.

local common = require "moonpost.cli.common"
local fleet = require "moonpost.operations.fleet"
local output = require "moonpost.cli.output"

---@param paused boolean
---@return moonpost.Command
local function command(paused)
  return {
    define = function(parser)
      common.define(parser)
      parser:argument("consumers", "Consumers of the app."):args("+"):argname "CONSUMER"
    end,
    run = function(loop, args)
      local worker <close> = common.open_to_operate(loop, args)
      for _, name in ipairs(args.consumers) do
        common.need_consumer(worker.app, name)
      end
      for _, name in ipairs(args.consumers) do
        fleet.pause(worker, name, paused)
      end
      local verb = paused and "paused" or "resumed"
      if args.json then
        return output.json { [verb] = args.consumers }
      end
      output.line("%s %s", verb, table.concat(args.consumers, ", "))
    end,
  }
end

local pause = command(true) --[[@as table]]
pause.opposite = command(false)
return pause
