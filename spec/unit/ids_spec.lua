local Ids = require "moonpost.ids"

it("counts UUIDs up without a repeat, with tokens taken in between", function()
  local ids = Ids.new {
    random = function(count)
      return ("\xFE"):rep(count)
    end,
  }
  for step = 1, 600, 2 do
    assert.equal(("fefefefe-fefe-4fef-8efe-%012x"):format(tonumber("fefefefefe", 16) + step), ids:uuid())
    ids:token()
  end
end)
