local testing = require "moonpost.testing"

describe("an export", function()
  local t

  local function done(tenant)
    return tonumber(t.redis:call("HGET", "exports:done", tenant)) or 0
  end

  before_each(function()
    t = testing.start { app = "app.lua", workers = 2 }
  end)

  after_each(function()
    t:stop()
  end)

  it("of a small tenant does not wait behind a large one's, which run two at a time", function()
    for report = 1, 40 do
      t:send("export.requested", { tenant = "large", report = report })
    end
    t:send("export.requested", { tenant = "small", report = 1 })
    t:advance "1500ms"
    assert.same({ 2, 1 }, { done "large", done "small" })
    t:advance "30s"
    assert.equal(40, done "large")
  end)

  it("waits while its tenant is suspended, at no cost in attempts", function()
    t.redis:call("SADD", "exports:suspended", "late")
    local id = t:send("export.requested", { tenant = "late", report = 1 })
    t:advance "630s"
    assert.equal("deferred", t:outcome("export", id).status)
    t.redis:call("DEL", "exports:suspended")
    t:advance "1m"
    assert.same({ 1, 1 }, { done "late", t:outcome("export", id).attempts })
  end)
end)
