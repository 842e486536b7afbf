-- The workflows that run beside the numbered messages: examples/checkout, with seconds for its waits.

local insist = require "insist"
local journal = require "journal"
local moonpost = require "moonpost"
local settings = require "settings"

local orders = {}

local ITEMS, PRICE = { { name = "tea" }, { name = "cup" } }, 30
-- By an order's number: paid before it, just after it, at its timeout, or not before the storm has ended.
local DELAYS = { [0] = "early", "100ms", "2s", "never" }

function orders.add_to(app)
  local example = require "shop"
  for name, route in pairs(example.routes) do
    app.routes[name] = route
  end
  for name, consumer in pairs(example.consumers) do
    app.consumers[name], consumer.lease, consumer.retry = consumer, settings.lease, { "100ms", "1s", "1s" }
  end
end

local function pay(number, options)
  options.id = "payment-" .. number
  insist("payment.confirmed", { order = number, amount = PRICE }, options)
end

-- Goes on from where the last sender was. Once the file `last` has text, it pays for the rest, and says so.
function orders.send(read)
  moonpost.spawn(function()
    local count = #read "orders" // 4
    repeat
      count = count + 1
      local delay = DELAYS[count % 4]
      if delay == "early" then
        pay(count, { wait = "confirm" })
      end
      insist("order.created", { id = count, items = ITEMS }, { id = "order-" .. count })
      if delay ~= "early" and delay ~= "never" then
        pay(count, { delay = delay })
      end
      journal("orders", string.pack("I4", count))
      moonpost.sleep "30ms"
    until read "last" ~= "" and count % 4 == 0
    for number = 3, count, 4 do
      pay(number, {})
    end
    journal("ordered", string.pack("I4", count))
  end)
end

return orders
