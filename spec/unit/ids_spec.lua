local Ids = require "moonpost.ids"
local host = require "moonpost.host"

describe("UUIDs", function()
  it("are of version 4, and no two in a row have a half in common", function()
    local ids, seen = Ids.new(host), {}
    for _ = 1, 1000 do
      local uuid = ids:uuid()
      assert.matches("^" .. ("xxxxxxxx%-xxxx%-4xxx%-[89ab]xxx%-xxxxxxxxxxxx"):gsub("x", "[0-9a-f]") .. "$", uuid)
      assert.is_nil(seen[uuid:sub(1, 18)] or seen[uuid:sub(19)])
      seen[uuid:sub(1, 18)], seen[uuid:sub(19)] = true, true
    end
  end)

  it("come from the host's randomness alone, so that a seed repeats them", function()
    local ids = Ids.new {
      random = function(count)
        return ("\xFE"):rep(count)
      end,
    }
    assert.equal("fefefefe-fefe-4efe-befe-fefefefefefe", ids:uuid())
  end)
end)
