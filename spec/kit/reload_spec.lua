-- The parts of hot reload that take too long on a real clock.

local support = require "spec.support"
local testing = require "moonpost.testing"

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
