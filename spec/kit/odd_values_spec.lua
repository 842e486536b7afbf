local moonpost = require "moonpost"
local shop = require "spec.kit.shop"

local function refuse()
  error "a metamethod was run"
end

describe("a value with metamethods", function()
  local function comparable()
    return setmetatable({ n = 1 }, { __eq = refuse })
  end

  it("fails only its attempt when it is the error, or is yielded", function()
    local handlers = {
      function()
        return nil, setmetatable({}, setmetatable({}, { __index = refuse, __eq = refuse }))
      end,
      function()
        coroutine.yield(comparable())
      end,
    }
    for _, handler in ipairs(handlers) do
      local t = shop.start(handler)
      local id = t:send("order", {})
      t:drain()
      assert.same({ "retrying", 1, 1 }, shop.outcome(t, id))
    end
  end)

  it("is data like any other to a send, a transaction and a resend", function()
    local route = { exchange = "orders", delivery = "check", expect = { "crm.all" }, resend = comparable }
    local t = shop.start(function() end, nil, { routes = { order = route } })
    t:send("order", comparable())
    t:run(function()
      moonpost.transaction("order", 7, comparable)
    end)
    t:advance "6m"
    assert.equal(4, #t:sent "order")
  end)
end)

describe("a wrong argument", function()
  it("is blamed on the user's line, not on ours", function()
    local t = shop.start(function(msg)
      moonpost.json.decode(msg.headers.absent)
    end)
    local id = t:send("order", {})
    t:drain()
    assert.matches("^[^:]*odd_values_spec.lua:%d+: bad argument #1 to 'decode'", t:outcome("work", id).error)
  end)
end)

describe("the kit", function()
  it("takes a number as a foreign message's id", function()
    local t = shop.start(function() end)
    t:publish { exchange = "orders", routing_key = "order", id = 43, data = {} }
    t:drain()
    assert.equal("done", t:outcome("work", 43).status)
  end)
end)
