-- Follows docs/tutorial.md block by block, on the shared servers and with a name of its own in place of "shop".
--
--   console   runs each "$" line, whose output must have the lines below it; "…" stands for any text
--   log       waits until `moonpost dev` has logged this
--   lua       is saved under the name in its first line, and diff changes the file that was last named

local host = require "moonpost.host"
local support = require "spec.support"

local function pattern_of(line)
  return (line:gsub("%p", "%%%0"):gsub(" ?… ?", ".*"))
end

it("works as the tutorial says", function()
  local app, dev, commands = support.app(), nil, 0
  local page = support.read("docs/tutorial.md"):gsub("shop", app.name)
  app.env.PATH = host.system.executable:match "^(.*)/" .. ":" .. host.getenv "PATH"
  local follow = {}

  function follow.console(block)
    for command, expected in (block .. "$"):gmatch " ([^\n]*)\n([^$]*)%$" do
      commands = commands + 1
      if command:find "^cd " then
        app.folder = app.folder .. "/" .. command:sub(4)
      elseif command == "moonpost dev" then
        dev = app:spawn "dev"
        dev:await(pattern_of(expected:match "[^\n]*"))
      else
        -- A reader takes a moment between two commands, in which the worker stores what it has logged.
        support.eventually(function()
          local result = support.run({ "sh", "-c", command }, { cwd = app.folder, env = app.env })
          local status = expected:find " 1 failure" and 1 or 0
          return result.status == status and result.stdout:find(pattern_of(expected:match "[^\n]*"))
        end, ("`%s` to print %q"):format(command, expected))
      end
    end
  end

  function follow.log(block)
    dev:await(pattern_of(block:match "[^\n]*"))
  end

  function follow.lua(block)
    app:write(block:match "^%-%- (%S+)", block)
  end

  function follow.diff(block, before)
    local path, old, new = before:match ".*`(%S+%.lua)`", block:match "^%-([^\n]*)\n%+([^\n]*)"
    app:write(path, (app:read(path):gsub(pattern_of(old), new)))
  end

  for before, kind, block in page:gmatch "(.-)```(%a+)\n(.-)```" do
    if kind ~= "sh" then -- The installation, which `./dev package --check` tries.
      follow[kind](block, before)
    end
  end
  assert.equal(select(2, page:gsub("\n%$ ", "")), commands)
  assert.equal(0, dev:stop())
end)
