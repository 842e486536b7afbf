-- The parts of hot reload that take too long on a real clock.

local support = require "spec.support"
local testing = require "moonpost.testing"

describe("a release", function()
  local function release_of(files)
    local t = testing.start { app = support.folder(files) .. "/app.lua" }
    t:stop()
    return t.fleet.members[1].worker.generation.release
  end
  local APP = 'require "rules"\nreturn { name = "shop" }'

  it("depends on the loaded files alone, and not on their folder or line ends", function()
    local first = release_of { ["app.lua"] = APP, ["rules.lua"] = "return 1" }
    assert.matches("^" .. ("%x"):rep(8) .. "$", first)
    local windows = "\xEF\xBB\xBF" .. APP:gsub("\n", "\r\n")
    assert.equal(first, release_of { ["app.lua"] = windows, ["rules.lua"] = "return 1", ["unused.lua"] = "" })
    assert.not_equal(first, release_of { ["app.lua"] = APP, ["rules.lua"] = "return 2" })
  end)

  it("begins with the app's label", function()
    assert.matches("^v1%.4%+%x+$", release_of { ["app.lua"] = 'return { name = "shop", release = "v1.4" }' })
  end)
end)

describe("a reload", function()
  it("gives up on a load that waits for ever, and names the line", function()
    local path = support.folder { ["app.lua"] = 'return { name = "shop" }' } .. "/app.lua"
    local t = testing.start { app = path }
    finally(function()
      t:stop()
    end)
    support.write(path, 'local moonpost = require "moonpost"\nwhile true do pcall(moonpost.sleep, "1s") end')
    local reloaded, err = pcall(t.reload, t)
    assert.is_false(reloaded)
    assert.matches("app.lua:2: timed out after 10s", tostring(err))
    support.write(path, 'return { name = "shop" }')
    t:reload()
  end)
end)
