local duration = require "moonpost.duration"
local schema = require "moonpost.app.schema"

local function refusal(check, value)
  return select(2, pcall(check, value, "key")).message
end

describe("the advice in an error", function()
  it("gives the duration that was meant, or else a plain example", function()
    for written, meant in pairs {
      ["30 sec"] = "30s",
      ["1h30m"] = "90m",
      ["2 weeks"] = "14d",
      ["3 months"] = "90d",
      ["250 Millis"] = "250ms",
      [".5s"] = "500ms",
      [45] = "45s",
      ["5 micros"] = "30s",
      ["1,5s"] = "30s",
    } do
      assert.matches(('(try "%s")'):format(meant), select(2, duration.parse(written)), 1, true)
    end
  end)

  it("gives the size that was meant", function()
    assert.matches('try "512MiB"', refusal(schema.size(1, 1 << 40), "512MB"))
  end)

  it("names the key that a list cannot have, and offers only lists that would pass", function()
    local waits = schema.list(schema.duration "0s")
    assert.matches('the key "base" .*{ "1s", "10s", "1m" }', refusal(waits, { base = "1s" }))
    assert.matches('{ "1s", "10s", "1m" }', refusal(waits, 3))
    assert.matches('{ "1s", "10s", "1m" }', refusal(waits, "1s, 5s"))
    assert.matches('try { "5s" }', refusal(waits, "5s"))
  end)
end)
