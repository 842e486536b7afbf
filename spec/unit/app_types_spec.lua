local support = require "spec.support"

describe("the types of app.lua", function()
  it("list exactly the keys that are accepted", function()
    local typed, accepted = {}, {}
    local types = support.read("scripts/moonpost/types/app.lua"):gsub("@class moonpost%.Tick.-\n\n", "")
    for name in types:gmatch "@field ([%w_]+)" do
      typed[name] = (typed[name] or 0) + 1
    end
    local source = support.read "scripts/moonpost/app/keys.lua"
    for name in source:gsub("%-%-[^\n]*", ""):gmatch "([%w_]+) = {%s*[%a]" do
      accepted[name] = (accepted[name] or 0) + 1
    end
    assert.same(accepted, typed)
  end)
end)
