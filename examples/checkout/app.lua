-- A checkout as one workflow: reserve, ask for payment, wait, and then pack or give the stock back.

local books = require "books"

local paid = {
  exchange = "payments",
  bind = "payment.confirmed",
  key = function(event)
    return event.data.order
  end,
  keep = "90d", -- An order that has failed must still find its payment when it is replayed.
}

return {
  name = "checkout",
  routes = {
    ["order.created"] = { exchange = "orders" },
    ["order.cancelled"] = { exchange = "orders" },
    ["item.pack"] = { exchange = "warehouse" },
    ["customer.notify"] = { exchange = "customers" },
    -- In a real shop, the payment provider sends this.
    ["payment.confirmed"] = { exchange = "payments" },
  },
  consumers = {
    checkout = { exchange = "orders", bind = "order.created", awaits = { paid = paid }, handler = require "checkout" },
    -- Money that comes after its order was cancelled goes back.
    refund = {
      exchange = "orders",
      bind = "order.cancelled",
      awaits = { paid = paid },
      handler = function(msg)
        local late = msg:wait("late payment", { event = "paid", key = msg.data.order, timeout = "14d" })
        if late then
          msg:step("refund", function(key)
            books.move(key, "money", "bank", "refunded", late.data.amount)
          end)
        end
      end,
    },
    pack = {
      exchange = "warehouse",
      bind = "item.pack",
      handler = function(msg)
        msg:step("pack", function(key)
          books.move(key, "stock", "reserved", "packed", 1)
        end)
        msg:reply("parcel with " .. msg.data.name)
      end,
    },
    notify = {
      exchange = "customers",
      bind = "customer.notify",
      handler = function(msg)
        msg:write("RPUSH", "told:" .. msg.data.order, msg.data.text)
      end,
    },
  },
}
