-- Handles one order. Returning means done; an error means another attempt.

local moonpost = require "moonpost"

---@param msg moonpost.Message
return function(msg)
  local order = msg.data
  if type(order) ~= "table" or not order.customer then
    return msg:reject "the order names no customer"
  end

  moonpost.log.info(("Thank you, %s!"):format(order.customer), { order = order.id })

  -- This is written together with the message's done mark: once, however often the message arrives.
  msg:write("INCR", "@NAME@:thanked")
end
