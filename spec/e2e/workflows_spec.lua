-- Workflows on real servers.

local Shop = require "spec.e2e.shop"
local support = require "spec.support"

it("takes workflows through `kill -9` to a payment and a gather, or to a timeout and an undo", function()
  local shop = Shop.new {
    routes = 'paid = { exchange = "$APP" }, item = { exchange = "$APP" }',
    consumer = 'lease = "1s", awaits = { paid = { exchange = "$APP", bind = "paid" } }',
    consumers = 'item = { exchange = "$APP", bind = "item", handler = function(msg) msg:reply(2 * msg.data.n) end }',
    handler = [[
      local function note(what) redis("RPUSH", "$APP:notes", msg.id .. " " .. what) end
      msg:step("reserve", function() note "reserved" end, { undo = function() note "released" end })
      local paid = msg:wait("payment", { event = "paid", key = msg.id, timeout = msg.data.timeout })
      if not paid then return msg:undo "not paid" end
      local packed = msg:gather("pack", "item", { { n = 1 }, { n = paid.data.amount } })
      msg:sleep("rest", "50ms")
      msg:write("RPUSH", "$APP:notes", msg.id .. " packed " .. table.concat(packed.results, " "))]],
  }
  local function total(name)
    return tonumber(shop.redis("HGET", ("{%s:0}:totals"):format(shop.name), name .. ":work"))
  end
  local worker = shop:start()
  shop:send("A", '{"timeout":"1h"}')
  support.eventually(function()
    return total "waiting" == 1
  end, "the first to wait")
  worker:kill()
  shop:send("A", '{"timeout":"1h"}')
  shop:send("B", '{"timeout":"200ms"}')
  shop:ok("send", "paid", '{"amount":21}', "--key", "A")
  worker = shop:start()
  shop:expect("notes", { "A reserved", "A packed 2 42", "B reserved", "B released" })
  support.eventually(function()
    assert.same({ 0, 1, 2 }, { total "waiting", total "undone", total "done" })
  end, "both to end")
  shop:expect("done", { "A", "B" })
  assert.same({}, shop.redis("KEYS", ("{%s:0}:wait*"):format(shop.name)))
  shop:finish(worker)
end)
