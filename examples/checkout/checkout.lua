-- The handler runs again from the top after each wait. Finished steps and waits then return what they did before.

local books = require "books"

return function(msg)
  local order = msg.data
  local function tell(text)
    msg:send("customer.notify", { order = order.id, text = text })
  end

  msg:step("reserve", function(key)
    books.move(key, "stock", "shelf", "reserved", #order.items)
  end, {
    undo = function(_, key)
      books.move(key, "stock", "reserved", "shelf", #order.items)
    end,
  })
  tell "Please pay within 30 minutes."

  local paid = msg:wait("payment", { event = "paid", key = order.id, timeout = "30m" })
  if not paid then
    msg:send("order.cancelled", { order = order.id })
    return msg:undo "not paid in time"
  end
  msg:step("take the money", function(key)
    books.move(key, "money", "bank", "earned", paid.data.amount)
  end)

  local packed = msg:gather("pack", "item.pack", order.items, { timeout = "1d" })
  tell(("%d of %d items are on their way."):format(packed.done, #order.items))

  msg:sleep("settle in", "3d")
  tell "How did we do?"
end
