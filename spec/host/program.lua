-- Runs Lua text in a process of its own, as a task of the host.

local host = require "moonpost.host"
local support = require "spec.support"

local program = {}

-- The text sees `host`, and the process exits when it ends.
function program.argv(text)
  local file = support.write(support.folder() .. "/main.lua", 'local host = require "moonpost.host" ' .. text)
  return { host.system.executable, "test", "-e", ("assert(loadfile %q)() os.exit(0)"):format(file) }
end

function program.start(text, options)
  return support.start(program.argv(text), options)
end

function program.run(text, options)
  return support.run(program.argv(text), options)
end

return program
