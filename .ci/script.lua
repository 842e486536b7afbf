-- Runs the Lua file named after `--` as a task of the host, with the further words as its arguments, and exits with
-- the status that it returns. Ctrl-C cuts it short, and either way all that it started is stopped first.

package.path = "./?.lua;./?/init.lua;" .. package.path

local Condition = require "moonpost.async.condition"
local errors = require "moonpost.errors"
local host = require "moonpost.host"
local scope = require "spec.support.scope"
local task = require "moonpost.async.task"

local loop, ended, words = task.current().loop, Condition.new(), { table.unpack(arg) }
repeat
  local skipped = table.remove(words, 1)
until skipped == "--"
for index, word in ipairs(words) do
  words[index] = word:gsub("^%+", "") -- See `script` in dev.
end

local watches = {}
for name, status in pairs { INT = 130, TERM = 143, HUP = 129 } do
  watches[#watches + 1] = host.system.signal(
    loop:watch(function()
      ended:notify(status)
    end),
    name
  )
end

local running
loop:spawn(function()
  running = task.current()
  local ok, result = xpcall(assert(loadfile(words[1])), function(err)
    return errors.is(err) and err.message or debug.traceback(err, 2)
  end, table.unpack(words, 2))
  if not ok then
    io.stderr:write("dev: ", result, "\n")
    for _, item in ipairs(scope.evidence()) do
      io.stderr:write(item.text ~= "" and ("%s:\n%s\n"):format(item.title, item.text:sub(-4000)) or "")
    end
  end
  running = nil
  ended:notify(ok and (result or 0) or 1)
end)

local status = ended:wait()
if running and running.waiter then
  -- It must not wake up to find its servers gone, or start new ones.
  running.waiter.task = false
end
while scope.depth() > 0 do
  scope.close()
end
for _, watch in ipairs(watches) do
  watch:close()
end
os.exit(status, true)
