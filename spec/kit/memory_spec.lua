local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local MIB = ("x"):rep(1 << 20)

-- Holds `data.mib` MiB for a second.
local function hold(msg)
  local held = {}
  for index = 1, msg.data.mib do
    held[index] = MIB .. index
  end
  moonpost.sleep "1s"
  return #held
end

local function start(workers, consumer)
  consumer.retry = {}
  return shop.launch { app = shop.app(hold, consumer, { limits = { memory = "8MiB" } }), workers = workers }
end

describe("limits.memory in the test kit", function()
  it("fails a handler that passes it, and none for what earlier ones have let go or the spec holds", function()
    local t, ballast, ids = start(1, { concurrency = 1 }), MIB:rep(16), {}
    for index, mib in ipairs { 7, 7, 9, 7 } do
      ids[index] = t:send("order", { mib = mib })
    end
    t:advance "1m"
    local failures = t:failed()
    assert.same({ 1, ids[3], 16 << 20 }, { #failures, failures[1].id, #ballast })
    assert.matches("limits.memory", failures[1].error, 1, true)
    assert.same({ "done", 1, 1 }, shop.outcome(t, ids[4]))
  end)

  it("is shared by the handlers of one worker, so that one which met another runs again, free of charge", function()
    local t = start(1, {})
    local first, second = t:send("order", { mib = 5 }), t:send("order", { mib = 5 })
    t:advance "1m"
    assert.same({ { "done", 1, 1 }, { "done", 1, 2 } }, { shop.outcome(t, first), shop.outcome(t, second) })
  end)

  it("does not charge a handler whose neighbour has ended by the time that its steps are recorded", function()
    local t = shop.start(function(msg)
      if msg.id == "neighbour" then
        return hold(msg)
      end
      msg:step("hold", function()
        return hold(msg)
      end, { once = true })
    end, { retry = {} }, { limits = { memory = "8MiB" } })
    function t.world.transit(_, item)
      return item[8] == "clear" and 0.9 or nil
    end
    t:send("order", { mib = 5 }, { id = "neighbour" })
    t:advance "500ms"
    local second = t:send("order", { mib = 5 })
    t:advance "1m"
    assert.same({ "done", 1, 2 }, shop.outcome(t, second))
  end)

  it("does not charge a handler for the garbage of one that has ended", function()
    local t = shop.start(function(msg)
      return msg.data.mib and hold(msg) or #MIB:rep(2)
    end, { retry = {}, concurrency = 1 }, { limits = { memory = "8MiB" } })
    t:send("order", { mib = 7 })
    local second = t:send("order", {})
    t:advance "1m"
    assert.equal("done", t:outcome("work", second).status)
  end)

  it("is not shared by two workers", function()
    local t = start(2, { concurrency = 1, prefetch = 1 })
    local first, second = t:send("order", { mib = 5 }), t:send("order", { mib = 5 })
    t:advance "1500ms"
    assert.same({ { "done", 1, 1 }, { "done", 1, 1 } }, { shop.outcome(t, first), shop.outcome(t, second) })
  end)
end)
