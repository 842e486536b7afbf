local signature = require "signature"
local testing = require "moonpost.testing"

local SECRET, BODY = "a secret for the specs", '{"shipment": "S1"}'

describe("the partner's reports of deliveries", function()
  local t

  before_each(function()
    t = testing.start { app = "app.lua", env = { PARTNER_SECRET = SECRET } }
  end)

  after_each(function()
    t:stop()
  end)

  it("are handled once, however often the partner sends them", function()
    for _ = 1, 2 do
      local headers = signature.headers(SECRET, "event-1", t:time(), BODY)
      assert.equal(202, t:webhook("partner", { body = BODY, headers = headers }).status)
      t:advance "1h"
    end
    assert.equal("done", t:outcome("delivered", "event-1").status)
    assert.equal(1, t:outcome("delivered", "event-1").runs)
  end)

  it("are refused when forged, changed or replayed", function()
    local headers = signature.headers(SECRET, "event-1", t:time(), BODY)
    local forged = signature.headers("a guess", "event-1", t:time(), BODY)
    assert.equal(401, t:webhook("partner", { body = BODY }).status)
    assert.equal(401, t:webhook("partner", { body = BODY, headers = forged }).status)
    assert.equal(401, t:webhook("partner", { body = BODY .. " ", headers = headers }).status)
    t:advance "6m"
    assert.equal(401, t:webhook("partner", { body = BODY, headers = headers }).status)
    assert.same({}, t:sent "shipment.delivered")
  end)
end)
