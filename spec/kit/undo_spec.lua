-- `undo` on a step, and `msg:undo`, on the virtual clock.

local moonpost = require "moonpost"
local saga = require "spec.kit.saga"
local shop = require "spec.kit.shop"

local log, order, status = saga.log, saga.order, saga.status

-- Books each of `names`, sleeps, and gives up. `before_undo` sees each undo's name and key.
local function booking(names, before_undo)
  return function(msg)
    for _, name in ipairs(names) do
      local function undo(result, key)
        if before_undo then
          before_undo(name, key)
        end
        moonpost.redis.call("RPUSH", "log", "-" .. result.booked)
      end
      msg:step(name, function()
        moonpost.redis.call("RPUSH", "log", name)
        return { booked = name }
      end, { undo = undo })
    end
    msg:sleep("think", "1h")
    msg:send("done", { sorry = true })
    pcall(msg.undo, msg, "changed their mind")
    msg:write("RPUSH", "log", "never")
  end
end

local TRIP = { "flight", "hotel", "car" }

describe("msg:undo", function()
  it("calls the undos last first, each with a key of its own, and leaves only a done mark", function()
    local seen = {}
    local t = shop.start(booking(TRIP, function(_, key)
      assert.is_nil(seen[key])
      seen[key] = true
    end))
    order(t, "A")
    t:advance "2h"
    local outcome = t:outcome("work", "A")
    assert.same({ "undone", "changed their mind" }, { outcome.status, outcome.reason })
    assert.same({ "flight hotel car -car -hotel -flight", 1 }, { log(t), #t:sent "done" })
    assert.same({}, saga.leftovers(t))
    order(t, "A")
    assert.equal(1, t:outcome("work", "A").duplicates)
  end)

  it("works without a wait", function()
    local t = shop.start(function(msg)
      msg:step("book", function() end, {
        undo = function()
          moonpost.redis.call("RPUSH", "log", "undone")
        end,
      })
      return msg:undo()
    end)
    order(t, "A")
    assert.same({ "undone", "undone", {} }, { status(t, "A"), log(t), saga.leftovers(t) })
  end)

  it("retries an undo under one key, and repeats none that has finished", function()
    local keys = {}
    local t = shop.start(booking(TRIP, function(name, key)
      keys[#keys + 1] = name == "hotel" and key or nil
      assert(name ~= "hotel" or #keys == 3, "busy")
    end))
    order(t, "A")
    t:advance "2h"
    assert.same({ "flight hotel car -car -hotel -flight", "undone", 1 }, { log(t), status(t, "A"), #t:sent "done" })
    assert.same({ keys[1], keys[1] }, { keys[2], keys[3] })
  end)

  for at, hotel in pairs { before = "-hotel", unrecorded = "-hotel -hotel", after = "-hotel" } do
    it("goes on if the worker dies at an undo: " .. at, function()
      local t = shop.start(booking(TRIP))
      t:crash { step = "undo: hotel", at = at }
      order(t, "A")
      t:advance "2h"
      assert.same({ "flight hotel car -car " .. hotel .. " -flight", "undone" }, { log(t), status(t, "A") })
    end)
  end

  it("goes to the failed store if an undo fails for good, and a replay finishes the rest", function()
    local broken = true
    local t = shop.start(booking(TRIP, function(name)
      assert(name ~= "hotel" or not broken, "the hotel is closed")
    end))
    order(t, "A")
    t:advance "2h"
    assert.matches("the hotel is closed", t:failed()[1].error)
    broken = false
    t:replay("work", "A")
    t:drain()
    assert.same({ "flight hotel car -car -hotel -flight", "undone" }, { log(t), status(t, "A") })
  end)

  it("fails by name if a reload has removed an undo", function()
    local t = shop.start(booking(TRIP))
    order(t, "A")
    t:reload(shop.app(booking { "flight", "car" }))
    t:advance "2h"
    assert.matches('the undo of step "hotel" is missing', t:failed()[1].error)
    assert.equal("flight hotel car", log(t))
  end)
end)
