-- `moonpost completion`: a shell's completion script, which argparse writes from the commands' own definitions.

local argparse = require "argparse"
local cli = require "moonpost.cli"

local completion = {}

---@param parser any
function completion.define(parser)
  parser:argument("shell", "The shell to write for."):choices { "bash", "zsh", "fish" }
end

---@param parent any
---@param name string
---@param summary string
---@param define? fun(parser: any)
---@return any parser
local function add(parent, name, summary, define)
  local parser = parent:command(name, summary .. ".")
  if define then
    define(parser)
  end
  return parser
end

---@param _ moonpost.Loop
---@param args table
function completion.run(_, args)
  local root = argparse "moonpost"
  root:flag("--version", "Print the version.")
  for _, entry in ipairs(cli.COMMANDS) do
    local define = cli.find(entry[1]).define
    local parser = add(root, entry[1], entry[2], define)
    -- argparse completes an argument's choices only for zsh, but a command's name for every shell.
    local first = args.shell ~= "zsh" and parser._arguments[1]
    for _, choice in ipairs(first and first._choices or {}) do
      add(parser, choice, entry[1] .. " " .. choice, define)
    end
  end
  io.stdout:write(root[("get_%s_complete"):format(args.shell)](root))
end

return completion
