-- Busted runs this first. What it loads stays loaded for the whole run; it opens and closes a scope for each block.

local busted = require "busted"
local scope = require "spec.support.scope"
require "spec.support"

local function on(channel, fn)
  busted.subscribe(channel, function()
    fn()
    return nil, true
  end)
end

for _, block in ipairs { "file", "describe" } do
  on({ block, "start" }, scope.open)
  on({ block, "end" }, scope.close)
end
busted.before_each(scope.open)
busted.after_each(scope.close)
on({ "exit" }, scope.close)

for _, outcome in ipairs { "failure", "error" } do
  on({ outcome }, function()
    busted.publish({ "evidence" }, scope.evidence())
  end)
end
